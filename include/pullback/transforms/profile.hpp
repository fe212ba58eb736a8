// Where the time and the memory go, op by op.
#pragma once

#include <iomanip>
#include <pullback/autodiff/primitives.hpp>
#include <sstream>
#include <string>
#include <vector>

namespace pullback {

/// The totals of all ops of one name.
struct OpProfile {
  std::string op;
  Index forward_calls = 0, backward_calls = 0;
  double forward_seconds = 0, backward_seconds = 0;  // forward includes any tangents
  std::size_t output_bytes = 0;                      // views count nothing
  std::size_t saved_bytes = 0;                       // kept alive for backward, inputs and weights included

  double seconds() const { return forward_seconds + backward_seconds; }
};

/// Measures the ops of this thread from its construction on. Printing it gives the table.
class Profile final : detail::Observer {
 public:
  Profile() = default;

  /// The slowest first.
  std::vector<OpProfile> rows() const {
    std::vector<OpProfile> sorted = rows_;
    std::ranges::sort(sorted, std::greater<>{}, &OpProfile::seconds);
    return sorted;
  }

  friend std::ostream& operator<<(std::ostream& out, const Profile& profile) { return out << profile.table(); }

 private:
  std::string table() const {
    const double elapsed = detail::Observation::seconds_since(start_);
    std::size_t width = std::string_view("outside ops").size();
    for (const OpProfile& row : rows_) width = std::max(width, row.op.size());
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << std::fixed << std::setprecision(2);
    const auto line = [&](std::string_view op, const auto&... cells) {
      text << op << std::string(width - op.size(), ' ');
      ((text << std::setw(13) << cells), ...) << '\n';
    };
    line("op", "time %", "calls", "forward ms", "backward ms", "output MB", "saved MB");
    double outside = elapsed;
    for (const OpProfile& row : rows()) {
      line(row.op, 100 * row.seconds() / elapsed, row.forward_calls, 1e3 * row.forward_seconds,
           1e3 * row.backward_seconds, 1e-6 * static_cast<double>(row.output_bytes),
           1e-6 * static_cast<double>(row.saved_bytes));
      outside -= row.seconds();
    }
    line("outside ops", 100 * outside / elapsed);
    return text.str();
  }

  OpProfile& row_for(std::string_view op) {
    const auto row = std::ranges::find(rows_, op, &OpProfile::op);
    return row != rows_.end() ? *row : rows_.emplace_back(OpProfile{.op = std::string(op)});
  }

  void see(const detail::ForwardEvent& event) override {
    OpProfile& row = row_for(event.op);
    ++row.forward_calls;
    row.forward_seconds += event.seconds;
    row.saved_bytes += detail::SavedBytes::of(event.node);
    const Storage* storage = event.output.body().storage.get();
    const auto is_viewed = [&](const AnyTensor* x) { return x->defined() && x->body().storage.get() == storage; };
    if (std::ranges::none_of(event.inputs, is_viewed)) row.output_bytes += storage->bytes;
  }

  void see(const detail::BackwardEvent& event) override {
    OpProfile& row = row_for(event.step.op);
    ++row.backward_calls;
    row.backward_seconds += event.seconds;
  }

  std::vector<OpProfile> rows_;
  detail::Observation::Clock::time_point start_ = detail::Observation::Clock::now();
};

}  // namespace pullback
