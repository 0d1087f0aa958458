#include "io/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/fail.h"

namespace mxfour::io {
namespace {

[[noreturn]] void fail_with_errno(const Path& path, std::string_view action) {
  fail(path.native(), "cannot ", action, ": ", std::generic_category().message(errno));
}

}  // namespace

Path folder_of(const Path& file) { return file.has_parent_path() ? file.parent_path() : "."; }

InputFile::InputFile(Path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail_with_errno(path_, "open it");
  try {
    struct stat status {};
    if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) fail(name(), "is not a file");
    size_ = status.st_size;
    if (size_ < 1024 && read(0, size_).starts_with("version https://git-lfs")) {
      fail(name(), "is a Git LFS pointer, not the file itself; run `git lfs pull`");
    }
  } catch (...) {
    close(descriptor_);
    throw;
  }
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(int64_t offset, int64_t bytes, void* to) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (got == 0) fail(name(), "is truncated: it ends before byte ", offset + bytes);
    if (got < 0 && errno != EINTR) fail_with_errno(path_, "read it");
    done += std::max<ssize_t>(got, 0);
  }
}

std::string InputFile::read(int64_t offset, int64_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, bytes, text.data());
  return text;
}

OutputFile::OutputFile(Path path, const Path& workplace)
    : path_(std::move(path)),
      hidden_(workplace / ("." + path_.filename().native() + "." + std::to_string(getpid()))),
      descriptor_(open(workplace.c_str(), O_WRONLY | O_CLOEXEC | O_TMPFILE, 0666)) {
  if (descriptor_ >= 0) return;
  descriptor_ = open(hidden_.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, 0666);
  if (descriptor_ < 0) fail_with_errno(path_, "create it");
  is_named_ = true;
}

OutputFile::~OutputFile() {
  close(descriptor_);
  if (is_named_) unlink(hidden_.c_str());
}

void OutputFile::resize(int64_t bytes) const {
  if (ftruncate(descriptor_, bytes) != 0) fail_with_errno(path_, "write it");
}

void OutputFile::write(int64_t offset, int64_t bytes, const void* from) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t put =
        pwrite(descriptor_, static_cast<const char*>(from) + done, bytes - done, offset + done);
    if (put < 0 && errno != EINTR) fail_with_errno(path_, "write it");
    done += std::max<ssize_t>(put, 0);
  }
  sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);  // flush() reports failures
}

void OutputFile::flush() const {
  if (fsync(descriptor_) != 0) fail_with_errno(path_, "write it");
}

void OutputFile::commit() {
  if (struct stat old{};
      stat(path_.c_str(), &old) == 0 && fchmod(descriptor_, old.st_mode & 0777) != 0)
    fail_with_errno(path_, "keep its mode");
  if (!is_named_) {
    const std::string own = "/proc/self/fd/" + std::to_string(descriptor_);
    if (linkat(AT_FDCWD, own.c_str(), AT_FDCWD, hidden_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      fail_with_errno(path_, "create it");
    }
    is_named_ = true;
  }
  if (rename(hidden_.c_str(), path_.c_str()) != 0) fail_with_errno(path_, "replace it");
  is_named_ = false;
  if (const int folder = open(folder_of(path_).c_str(), O_RDONLY | O_CLOEXEC); folder >= 0) {
    fsync(folder);
    close(folder);
  }
}

FolderLock::FolderLock(const Path& folder)
    : descriptor_(open(folder.c_str(), O_RDONLY | O_CLOEXEC)) {
  flock(descriptor_, LOCK_EX);  // some network file systems have no such locks
}

FolderLock::~FolderLock() { close(descriptor_); }

}  // namespace mxfour::io
