#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "autotrainer/base/descriptor.h"
#include "autotrainer/base/environment.h"
#include "autotrainer/system/job.h"

namespace autotrainer {

inline constexpr const char* kLoopback = "127.0.0.1";

/// Whether the name means this host wherever it is used. A host's own name does not, even if
/// /etc/hosts maps it to loopback.
bool is_loopback(const std::string& host);

/// A socket that holds `port`, or with 0 a free one, on loopback or on every interface. Until it
/// listens, a server may still bind the port, but the kernel gives it to no one else. Throws
/// std::system_error if the port is taken.
Descriptor bind_port(int port, bool loopback_only);
int port_of(const Descriptor& socket);

/// Why `port` cannot be bound on loopback; empty if it can.
std::string probe_port(int port);

/// Why nothing accepts a connection there within a few seconds; empty if something does.
std::string probe_server(const std::string& host, int port);

struct Network {
  std::string default_interface = {};  ///< Empty without a default route.
  bool name_is_loopback = false;       ///< Whether this host's name resolves to loopback.
};

Network probe_network(const std::filesystem::path& tables = "/proc/net");

/// The interfaces that Gloo and NCCL should be told of for this job, unless the user has told them.
Variables interface_variables(const Job& job, const Network& network, const Environment& current);

/// What `configure_nccl` sets: the default route's interface, and with `debug` NCCL's own log.
Variables nccl_variables(bool debug, const Network& network, const Environment& current);

/// Sets `nccl_variables` in this process. Returns NCCL_SOCKET_IFNAME, if it has a value.
std::optional<std::string> configure_nccl(bool debug = false);

}  // namespace autotrainer
