// Binds and probes TCP ports, finds the default route's interface, and derives the interface
// variables of Gloo and NCCL.

#include "autotrainer/system/network.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <iterator>
#include <map>
#include <memory>
#include <sstream>
#include <system_error>

#include "base/text.h"

namespace autotrainer {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

Addresses resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const bool failed =
      ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0;
  return {failed ? nullptr : found, ::freeaddrinfo};
}

template <typename Value>
void set_option(const Descriptor& socket, int level, int name, Value value) {
  ::setsockopt(socket.get(), level, name, &value, sizeof value);
}

template <typename Address>
Descriptor bound(Descriptor socket, const Address& address) {
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);  // A port that was just closed counts as free.
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  return socket;
}

bool own_name_is_loopback() {
  std::array<char, 256> name{};
  std::array<char, NI_MAXHOST> address{};
  ::gethostname(name.data(), name.size() - 1);
  const auto found = resolve(name.data(), 0);
  return !found || (::getnameinfo(found->ai_addr, found->ai_addrlen, address.data(), address.size(),
                                  nullptr, 0, NI_NUMERICHOST) == 0 &&
                    is_loopback(address.data()));
}

/// The positions of the columns that we read in one of Linux's routing tables.
struct RouteColumns {
  std::size_t interface;
  std::size_t mask;
  std::size_t metric;
  int metric_base;
};

std::string default_interface(const std::filesystem::path& table, const RouteColumns& columns) {
  std::map<unsigned long, std::string> by_metric;
  std::ifstream file(table);
  for (std::string line; std::getline(file, line);) {
    std::istringstream stream(line);
    const std::vector<std::string> words(std::istream_iterator<std::string>{stream}, {});
    if (words.size() > std::max(columns.interface, columns.mask) &&
        words[columns.mask].find_first_not_of('0') == std::string::npos &&
        words[columns.interface] != "lo") {
      by_metric.emplace(std::strtoul(words[columns.metric].c_str(), nullptr, columns.metric_base),
                        words[columns.interface]);
    }
  }
  return by_metric.empty() ? "" : by_metric.begin()->second;
}

Variables only_new(Variables wanted, const Environment& current) {
  std::erase_if(wanted, [&](const auto& variable) {
    return variable.second.empty() || !current.text(variable.first).empty();
  });
  return wanted;
}

}  // namespace

bool is_loopback(const std::string& host) {
  in_addr address{};
  return lowercase(host) == "localhost" || host == "::1" ||
         (host.starts_with("127.") && ::inet_pton(AF_INET, host.c_str(), &address) == 1);
}

Descriptor bind_port(int port, bool loopback_only) {
  const auto number = htons(static_cast<std::uint16_t>(port));
  if (!loopback_only) {
    if (Descriptor both(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)); both.get() >= 0) {
      set_option(both, IPPROTO_IPV6, IPV6_V6ONLY, 0);
      return bound(std::move(both), sockaddr_in6{.sin6_family = AF_INET6, .sin6_port = number});
    }
  }
  return bound(Descriptor(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)),
               sockaddr_in{.sin_family = AF_INET,
                           .sin_port = number,
                           .sin_addr = {htonl(loopback_only ? INADDR_LOOPBACK : INADDR_ANY)}});
}

int port_of(const Descriptor& socket) {
  sockaddr_in6 address{};  // IPv4 and IPv6 addresses keep the port in the same place.
  socklen_t size = sizeof address;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

std::string probe_port(int port) {
  try {
    bind_port(port, /*loopback_only=*/true);
    return {};
  } catch (const std::system_error& error) {
    return error.code().message();
  }
}

std::string probe_server(const std::string& host, int port) {
  std::string error = "the name does not resolve";
  const auto addresses = resolve(host, port);
  for (const auto* address = addresses.get(); address != nullptr; address = address->ai_next) {
    const Descriptor socket(::socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    set_option(socket, SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = 3});
    if (::connect(socket.get(), address->ai_addr, address->ai_addrlen) == 0) {
      return {};
    }
    error = errno == EINPROGRESS ? "no answer" : std::generic_category().message(errno);
  }
  return error;
}

Network probe_network(const std::filesystem::path& tables) {
  auto interface = default_interface(tables / "route",
                                     {.interface = 0, .mask = 7, .metric = 6, .metric_base = 10});
  if (interface.empty()) {
    interface = default_interface(tables / "ipv6_route",
                                  {.interface = 9, .mask = 1, .metric = 5, .metric_base = 16});
  }
  return {.default_interface = interface, .name_is_loopback = own_name_is_loopback()};
}

Variables interface_variables(const Job& job, const Network& network, const Environment& current) {
  if (job.on_loopback()) {
    return only_new({{"GLOO_SOCKET_IFNAME", "lo"}, {"NCCL_SOCKET_IFNAME", "lo"}}, current);
  }
  // Gloo offers its peers the address of the host's name, which Debian maps to loopback.
  const auto interface = network.name_is_loopback ? network.default_interface : "";
  return only_new({{"GLOO_SOCKET_IFNAME", interface}}, current);
}

Variables nccl_variables(bool debug, const Network& network, const Environment& current) {
  return only_new(
      {{"NCCL_SOCKET_IFNAME", network.default_interface}, {"NCCL_DEBUG", debug ? "INFO" : ""}},
      current);
}

std::optional<std::string> configure_nccl(bool debug) {
  set_variables(nccl_variables(debug, probe_network(), Environment::current()));
  const auto interface = Environment::current().text("NCCL_SOCKET_IFNAME");
  return interface.empty() ? std::nullopt : std::optional(interface);
}

}  // namespace autotrainer
