// The backend that a program is built for. CMake builds NAME for the CPU, and NAME_cuda from the same source.
#pragma once

#include <CLI/CLI.hpp>
#include <pullback/backend/cpu/backend.hpp>

#ifdef PULLBACK_ON_CUDA
#include <pullback/backend/cuda/cuda.hpp>
#endif

namespace support {

#ifdef PULLBACK_ON_CUDA
using Device = pullback::Cuda;
#else
using Device = pullback::Cpu;
#endif

/// `examples/run` chooses the build by this flag, so the program has only to check it.
inline void add_device_flag(CLI::App& app) {
  const auto check = [program = app.get_name()](const std::string& device) -> std::string {
    if (device == pullback::BackendTraits<Device>::name) return "";
    if (device != "cpu" && device != "cuda") return device + " is neither cpu nor cuda";
    return "this build is not for " + device + "; use examples/run " + program + " --device " + device;
  };
  app.add_option("--device", "cpu or cuda")->default_str(pullback::BackendTraits<Device>::name)->check(check);
}

}  // namespace support
