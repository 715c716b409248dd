#pragma once

// Declares the rendezvous, at which a job's ranks find each other before they form a process group.

#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <string>

#include "autotrainer/base/log.h"
#include "autotrainer/system/job.h"

#pragma GCC visibility push(default)
namespace c10d {
class Store;
}  // namespace c10d

namespace autotrainer {

/// The address of the store at which a job's ranks have met. The store lives as long as the
/// process.
struct StoreAddress {
  std::string host;
  int port = 0;
  std::string prefix;  ///< The prefix of this rendezvous's keys, unique to it.
};

/// Waits until every rank has arrived, and tells Gloo and NCCL which network interface to use.
/// After the job's timeout it throws, naming the address and the missing ranks. `poll` is called
/// during the wait, and may throw to end it.
StoreAddress rendezvous(const Job& job, const Log& log, const std::function<void()>& poll = [] {});

/// Returns a view of the store at this address, under its prefix.
c10::intrusive_ptr<c10d::Store> store_of(const StoreAddress& address);

}  // namespace autotrainer
#pragma GCC visibility pop
