// How many cores this process may use.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <cstdio>
#include <pullback/core/shape.hpp>
#include <sstream>
#include <string>

namespace pullback::cpu {
namespace cores_detail {

/// The start of a small file, or nothing if there is no such file.
[[gnu::cold]] inline std::string contents_of(const std::string& path) {
  std::string text;
  if (std::FILE* file = std::fopen(path.c_str(), "re")) {
    text.resize(4096);
    text.resize(std::fread(text.data(), 1, text.size(), file));
    std::fclose(file);
  }
  return text;
}

/// `cores`, or fewer if the quota of a control group or of one above it allows fewer.
[[gnu::cold]] inline Index within_quotas(Index cores, const std::string& mount, const std::string& group) {
  const std::string folder = mount + group;
  // Version 2 has both numbers in one file, and version 1 a file for each. No quota reads as "max" or -1.
  std::istringstream numbers(contents_of(folder + "/cpu.max") + contents_of(folder + "/cpu.cfs_quota_us") +
                             contents_of(folder + "/cpu.cfs_period_us"));
  if (Index quota = 0, period = 0; numbers >> quota >> period && quota > 0 && period > 0)
    cores = std::min(cores, ceil_div(quota, period));
  const std::size_t parent = group.rfind('/');
  return parent == std::string::npos ? cores : within_quotas(cores, mount, group.substr(0, parent));
}

}  // namespace cores_detail

/// `cores`, or as many as this process's CPU quota can keep busy, by the /proc and /sys under `root`. A container may
/// have its own group mounted as the top one; then the folders below are missing, and the walk up still finds it.
[[gnu::cold]] inline Index within_cpu_quota(Index cores, const std::string& root = "") {
  using namespace cores_detail;
  std::istringstream lines(contents_of(root + "/proc/self/cgroup"));
  for (std::string id, controllers, group;
       std::getline(std::getline(std::getline(lines, id, ':'), controllers, ':'), group);) {
    if (controllers.empty()) cores = within_quotas(cores, root + "/sys/fs/cgroup", group);
    if (("," + controllers + ",").find(",cpu,") != std::string::npos)
      cores = within_quotas(cores, root + "/sys/fs/cgroup/cpu", group);
  }
  return cores;
}

/// The cores that this process may use: its affinity mask, and its CPU quota.
[[gnu::cold]] inline int usable_cores() {
  Index cores = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::max<Index>(within_cpu_quota(cores), 1));
}

}  // namespace pullback::cpu
