// A short stand-in for some bytes, to tell whether two runs or two processes have the same ones.
#pragma once

#include <cstdint>
#include <string_view>

namespace pullback {

/// FNV-1a, which is the same on every platform. Pass an earlier result as `before` to continue it.
constexpr std::uint64_t fingerprint(std::string_view bytes, std::uint64_t before = 0xcbf29ce484222325) {
  std::uint64_t hash = before;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

}  // namespace pullback
