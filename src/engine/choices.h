// From a request's settings to what the sampler does with one row.
#pragma once

#include "engine/scheduler.h"

namespace mxfour::engine {

/// Throws unless the request's own fields make sense for this vocabulary.
void check_request(const Request& request, int64_t vocabulary);

/// Whether a draw has to wait until the token before it is known.
bool needs_history(const Request& request);

/// For the logits at `position`. The result refers to the job and to `edits`.
Choice choice_at(const Job& job, int position, std::vector<LogitEdit>& edits);

}  // namespace mxfour::engine
