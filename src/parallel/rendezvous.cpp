// Connects a job's ranks to one TCP store and waits for all of them, with a timeout that names the
// missing ones.

#include "parallel/rendezvous.h"

#include <sys/socket.h>

#include <map>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "autotrainer/system/network.h"
#include "base/text.h"
#include "launch/rank_registry.h"

namespace autotrainer {
namespace {

using namespace std::chrono_literals;
using Store = c10::intrusive_ptr<c10d::Store>;

/// Returns the cached connection to the store on `port`. It is never destroyed, since slower ranks
/// may still be reading when rank 0 is done with its group.
Store& connection_to(int port) {
  static auto* const connections = new std::map<int, Store>;
  return (*connections)[port];
}

class Waiter {
 public:
  Waiter(const Job& job, const Log& log, const std::function<void()>& poll)
      : job_(job), log_(log), poll_(poll), registry_(job) {}

  StoreAddress meet(const std::string& prefix) {
    const StoreAddress address{
        .host = registry_.host(), .port = job_.master_port, .prefix = prefix};
    if (auto& connection = connection_to(address.port); !connection) {
      connection = job_.rank == 0 && !job_.agent_store ? listen() : connect();
    }
    try {
      call_roll(*store_of(address));
    } catch (const c10::DistError& error) {
      throw std::runtime_error(waiting(first_line(error.what_without_backtrace())).text());
    }
    return address;
  }

 private:
  c10d::TCPStoreOptions options() const {
    return {.port = static_cast<std::uint16_t>(job_.master_port),
            .waitWorkers = false,
            .timeout = std::chrono::seconds(job_.timeout_seconds)};
  }

  /// Starts the store's server on a socket that we bind, since TCPStore's own would be open on
  /// every interface.
  Store listen() const {
    auto server = options();
    server.isServer = true;
    try {
      auto socket = bind_port(job_.master_port, job_.on_loopback());
      if (::listen(socket.get(), SOMAXCONN) != 0) {
        throw std::system_error(errno, std::generic_category());
      }
      server.masterListenFd = socket.release();
    } catch (const std::system_error& error) {
      throw std::runtime_error(registry_.cannot_listen(error.code().message()).text());
    }
    return c10::make_intrusive<c10d::TCPStore>(kLoopback, server);
  }

  /// Connects to the store once it answers. TCPStore would wait too, but would ignore Ctrl-C and
  /// print a stack trace for each try.
  Store connect() {
    for (;;) {
      const auto obstacle = probe_server(registry_.host(), job_.master_port);
      if (obstacle.empty()) {
        return c10::make_intrusive<c10d::TCPStore>(registry_.host(), options());
      }
      pause(obstacle);
    }
  }

  void call_roll(c10d::Store& store) {
    const auto entry = registry_.entry();
    store.append("registry", std::vector<std::uint8_t>(entry.begin(), entry.end()));
    while (!registry_.read(store.get_to_str("registry"))) {
      pause({});
    }
  }

  std::chrono::steady_clock::duration waited() const {
    return std::chrono::steady_clock::now() - start_;
  }

  Finding waiting(const std::string& obstacle) const {
    return registry_.waiting(static_cast<int>(waited() / 1s), obstacle);
  }

  void pause(const std::string& obstacle) {
    constexpr auto kPatience = 60s;
    if (waited() >= std::chrono::seconds(job_.timeout_seconds)) {
      throw std::runtime_error(waiting(obstacle).text());
    }
    if (waited() >= kPatience && !std::exchange(warned_, true)) {
      log_.tell(waiting(obstacle));
    }
    poll_();
    std::this_thread::sleep_for(std::clamp(1ms * (waited() / 20ms), 5ms, 250ms));
  }

  const Job& job_;
  const Log& log_;
  const std::function<void()>& poll_;
  RankRegistry registry_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool warned_ = false;
};

}  // namespace

StoreAddress rendezvous(const Job& job, const Log& log, const std::function<void()>& poll) {
  static int meetings = 0;
  const auto network = job.on_loopback() ? Network{} : probe_network();
  set_variables(interface_variables(job, network, Environment::current()));
  return Waiter(job, log, poll).meet(c10::str("autotrainer/", job.attempt, '/', meetings++));
}

c10::intrusive_ptr<c10d::Store> store_of(const StoreAddress& address) {
  return c10::make_intrusive<c10d::PrefixStore>(address.prefix, connection_to(address.port));
}

}  // namespace autotrainer
