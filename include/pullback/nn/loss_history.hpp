// Losses and other figures by step, as CSV and as a curve for the terminal.
#pragma once

#include <charconv>
#include <pullback/nn/plot.hpp>
#include <vector>

namespace pullback {
namespace detail {

/// The fewest digits that give the number back as a W.
template <Wide W>
std::string shortest_text(W x) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), x).ptr};
}

}  // namespace detail

/// A template only so that a program which does not use it does not compile it.
template <class = void>
class BasicLossHistory {
 public:
  struct Series {
    std::string name;
    std::vector<Index> steps;  // rising
    std::vector<double> values;

    friend bool operator==(const Series&, const Series&) = default;
  };

  /// Adds a point to the series `name`, which the first such call creates.
  void add(Index step, double value, std::string_view name = "loss") {
    const auto found = std::find_if(series_.begin(), series_.end(), [&](const Series& x) { return x.name == name; });
    Series& series = found != series_.end() ? *found : series_.emplace_back(Series{std::string(name), {}, {}});
    if (!series.steps.empty() && step <= series.steps.back())
      fail("LossHistory", "steps must rise, but ", step, " follows ", series.steps.back(), " in \"", name, '"');
    series.steps.push_back(step);
    series.values.push_back(value);
  }

  const std::vector<Series>& series() const { return series_; }
  bool operator==(const BasicLossHistory&) const = default;

  /// A row for each step and a column for each series, empty where it has no point.
  std::string csv() const {
    std::string text = "step";
    decltype(Series::steps) steps;
    for (const Series& each : series_) {
      text += detail::join({",", field(each.name)});
      steps.insert(steps.end(), each.steps.begin(), each.steps.end());
    }
    std::sort(steps.begin(), steps.end());
    steps.erase(std::unique(steps.begin(), steps.end()), steps.end());
    for (const auto step : steps) {
      text += '\n' + std::to_string(step);
      for (const Series& each : series_) {
        const auto at = std::lower_bound(each.steps.begin(), each.steps.end(), step);
        text += ',';
        if (at != each.steps.end() && *at == step) text += field(each.values[to_size(at - each.steps.begin())]);
      }
    }
    return text += '\n';
  }

  /// Lines of UTF-8: the first series as a curve, the others as marks. Points that share a column are averaged, and
  /// those that have no place on the scale are counted below it. Empty if there are no points.
  std::string plot(const PlotOptions& options = {}) const {
    constexpr int most = 4096;
    if (std::min(options.width, options.height) < 2 || std::max(options.width, options.height) > most)
      fail("LossHistory", "a plot has 2 to ", most, " characters each way, not ", options.width, " by ",
           options.height);
    return series_.empty() ? std::string() : detail::Plot<Series>(series_, options).text();
  }

 private:
  /// A CSV field that a spreadsheet shows as this text, and never runs as a formula.
  static std::string field(std::string text) {
    if (text.find_first_of("=+-@\t\r") == 0) text.insert(0, 1, '\'');
    if (text.find_first_of(",;\"\t\r\n") == std::string::npos) return text;
    std::string quoted = "\"";
    for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
    return quoted += '"';
  }

  /// A value that was a float gets only a float's digits.
  static std::string field(double x) {
    const bool is_float = std::abs(x) <= std::numeric_limits<float>::max() && static_cast<float>(x) == x;
    return is_float ? detail::shortest_text(static_cast<float>(x)) : detail::shortest_text(x);
  }

  std::vector<Series> series_;
};

using LossHistory = BasicLossHistory<>;

}  // namespace pullback
