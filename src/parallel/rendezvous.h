#pragma once

#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <string>

#include "autotrainer/base/log.h"
#include "autotrainer/system/job.h"

namespace c10d {
class Store;
}  // namespace c10d

namespace autotrainer {

/// The store at which a job's ranks have met. It lives as long as the process.
struct Meeting {
  std::string host;
  int port = 0;
  std::string prefix;  ///< For its keys; another for each meeting.
};

/// Waits until every rank has come, and tells Gloo and NCCL their interface. After the job's
/// timeout it throws, naming the address and the missing ranks. `poll` is called while it waits,
/// and may throw to end that.
Meeting rendezvous(const Job& job, const Log& log, const std::function<void()>& poll = [] {});

/// A view of that store, under the meeting's prefix.
c10::intrusive_ptr<c10d::Store> store_of(const Meeting& meeting);

}  // namespace autotrainer
