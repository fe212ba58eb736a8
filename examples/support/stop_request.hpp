// Ctrl-C as a request to stop, so that a run can finish its step and save.
#pragma once

#include <csignal>
#include <initializer_list>

namespace support {

/// While one lives, SIGINT and SIGTERM are noted and do not end the process.
class StopRequest {
 public:
  StopRequest() {
    handle_with([](int signal) { received = signal; });
  }
  StopRequest(const StopRequest&) = delete;
  StopRequest& operator=(const StopRequest&) = delete;
  ~StopRequest() { handle_with(SIG_DFL); }

  /// The signal that asked the run to stop, or 0.
  static int signal() { return received; }

 private:
  static void handle_with(void (*handler)(int)) {
    for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, handler);
  }

  static inline volatile std::sig_atomic_t received = 0;
};

}  // namespace support
