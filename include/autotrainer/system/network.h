#pragma once

// Declares helpers that bind and probe ports, and choose the network interface for Gloo and NCCL.

#include <filesystem>
#include <optional>
#include <string>

#include "autotrainer/base/descriptor.h"
#include "autotrainer/base/environment.h"
#include "autotrainer/system/job.h"

#pragma GCC visibility push(default)
namespace autotrainer {

inline constexpr const char* kLoopback = "127.0.0.1";

/// Returns whether the name means the local host wherever it is used. A host's own name does not,
/// even if /etc/hosts maps it to loopback.
bool is_loopback(const std::string& host);

/// Returns a socket bound to `port`, or with 0 to a free one, on loopback or on every interface.
/// Until it listens, a server may still bind the port, but Linux does not hand it out as a free
/// one. Throws std::system_error if the port is taken.
Descriptor bind_port(int port, bool loopback_only);
int port_of(const Descriptor& socket);

/// Returns why `port` cannot be bound on loopback, or an empty string if it can.
std::string probe_port(int port);

/// Returns why no server accepts a connection there within a few seconds, or an empty string if one
/// does.
std::string probe_server(const std::string& host, int port);

struct Network {
  std::string default_interface = {};  ///< The default route's interface; empty if there is none.
  bool name_is_loopback = false;       ///< Whether this host's name resolves to loopback.
};

Network probe_network(const std::filesystem::path& tables = "/proc/net");

/// Returns the variables that tell Gloo and NCCL which interface to use for this job, except those
/// that the user has set.
Variables interface_variables(const Job& job, const Network& network, const Environment& current);

/// Returns the variables that `configure_nccl` sets: the default route's interface, and with
/// `debug` NCCL's own log.
Variables nccl_variables(bool debug, const Network& network, const Environment& current);

/// Sets `nccl_variables` in this process. Returns NCCL_SOCKET_IFNAME, if it has a value.
std::optional<std::string> configure_nccl(bool debug = false);

}  // namespace autotrainer
#pragma GCC visibility pop
