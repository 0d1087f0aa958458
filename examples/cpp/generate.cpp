// Continues prompts of token ids with a gpt-oss, greedily and all at once.
//
//   generate FOLDER_OR_GGUF cpu|cuda NEW_TOKENS "1 2 3" "4 5" ...
#include <mxfour/engine.h>
#include <mxfour/loading.h>

#include <iostream>
#include <iterator>
#include <sstream>
#include <thread>

namespace {

/// A program that cares for speed on a CPU would keep a pool.
void on_every_core(const std::function<void()>& work) {
  std::vector<std::jthread> others;
  for (unsigned i = 1; i < std::thread::hardware_concurrency(); ++i) others.emplace_back(work);
  work();
}

std::vector<int32_t> ids_of(const std::string& text) {
  std::istringstream words(text);
  std::vector<int32_t> ids(std::istream_iterator<int32_t>(words), {});
  if (!words.eof()) throw std::invalid_argument("a prompt must be token ids, got " + text);
  return ids;
}

void generate(const char* source, mxfour::Device device, int new_tokens, std::span<char*> prompts) {
  mxfour::Context context;
  context.threads = {on_every_core};
  mxfour::Engine engine(mxfour::load_model(source, device, context.threads),
                        {.cache_tokens = 16384});

  std::map<int64_t, std::string> replies;  // by request
  for (const char* prompt : prompts)
    engine.submit(
        {.prompt = ids_of(prompt), .max_new_tokens = new_tokens, .sampling = {.temperature = 0}});
  while (engine.is_busy()) {
    for (const mxfour::Event& event : engine.step(context)) {
      if (event.ending == mxfour::Ending::kNotFinite)
        throw std::runtime_error("the logits are not finite");
      replies[event.request] += std::to_string(event.token.token) + " ";
    }
  }
  for (const auto& [request, reply] : replies) std::cout << reply << "\n";
}

}  // namespace

int main(int count, char** words) try {
  const std::string_view device = count < 5 ? "" : words[2];
  if (device != "cpu" && device != "cuda")
    throw std::invalid_argument("usage: generate FOLDER_OR_GGUF cpu|cuda NEW_TOKENS PROMPT...");
  generate(words[1], device == "cpu" ? mxfour::Device{} : mxfour::Device{0}, std::stoi(words[3]),
           {words + 4, words + count});
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
