// Where the time and the memory go, op by op.
#pragma once

#include <pullback/transforms/inspection.hpp>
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
/// A template only so that a program which does not use it does not compile it.
template <class Row = OpProfile>
class BasicProfile final : detail::Observer {
 public:
  BasicProfile() = default;

  /// The slowest first.
  std::vector<Row> rows() const {
    std::vector<Row> sorted = rows_;
    std::sort(sorted.begin(), sorted.end(), [](const Row& a, const Row& b) { return a.seconds() > b.seconds(); });
    return sorted;
  }

  friend std::ostream& operator<<(std::ostream& out, const BasicProfile& profile) { return out << profile.table(); }

 private:
  std::string table() const {
    const double elapsed = detail::seconds_since(start_);
    std::size_t width = std::string_view("outside ops").size();
    for (const Row& row : rows_) width = std::max(width, row.op.size());
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text.setf(std::ios::fixed);
    text.precision(2);
    const auto line = [&](std::string_view op, const auto&... cells) {
      text << op << std::string(width - op.size(), ' ');
      ((text.width(13), text << cells), ...) << '\n';
    };
    line("op", "time %", "calls", "forward ms", "backward ms", "output MB", "saved MB");
    double outside = elapsed;
    for (const Row& row : rows()) {
      line(row.op, 100 * row.seconds() / elapsed, row.forward_calls, 1e3 * row.forward_seconds,
           1e3 * row.backward_seconds, 1e-6 * static_cast<double>(row.output_bytes),
           1e-6 * static_cast<double>(row.saved_bytes));
      outside -= row.seconds();
    }
    line("outside ops", 100 * outside / elapsed);
    return text.str();
  }

  Row& row_for(std::string_view op) {
    for (Row& row : rows_)
      if (row.op == op) return row;
    return rows_.emplace_back(Row{.op = std::string(op)});
  }

  void see(const detail::ForwardEvent& event) override {
    Row& row = row_for(event.op);
    ++row.forward_calls;
    row.forward_seconds += event.seconds;
    row.saved_bytes += detail::SavedBytes::of(event.node);
    const Storage* storage = event.output.body().storage.get();
    const auto is_viewed = [&](const AnyTensor* x) { return x->defined() && x->body().storage.get() == storage; };
    if (std::none_of(event.inputs.begin(), event.inputs.end(), is_viewed)) row.output_bytes += storage->bytes;
  }

  void see(const detail::BackwardEvent& event) override {
    Row& row = row_for(event.step.op);
    ++row.backward_calls;
    row.backward_seconds += event.seconds;
  }

  std::vector<Row> rows_;
  detail::Nanoseconds start_ = detail::now();
};

using Profile = BasicProfile<>;

}  // namespace pullback
