// Everything that a training run needs in order to continue, in one safetensors file. Numbers are stored as tensors,
// so that they keep every bit, and text as metadata.
#pragma once

#include <pullback/io/safetensors.hpp>
#include <pullback/nn/batcher.hpp>
#include <pullback/nn/loss_history.hpp>

namespace pullback {
namespace io {

inline constexpr const char* state_version_key = "pullback.training_state";
inline constexpr const char* state_version = "1";
inline constexpr const char* state_text_prefix = "text.";

template <class V>
concept StateNumber = std::integral<V> || Wide<V>;

/// A small value that a training state can hold beside its tensors.
template <class V>
concept StateValue = StateNumber<V> || std::same_as<V, std::string> ||
                     (StateNumber<typename V::value_type> && std::same_as<V, std::vector<typename V::value_type>>);

/// The element type that a number is stored as. A 64-bit unsigned one wraps around, and back again.
template <StateNumber V>
using StoredNumber = std::conditional_t<Wide<V>, V, std::int64_t>;

struct StateWriter {
  NamedTensors tensors;
  Metadata metadata{{state_version_key, state_version}};

  template <StateValue V>
  void write(const std::string& name, const V& value) {
    if constexpr (std::same_as<V, std::string>) metadata[state_text_prefix + name] = value;
    else if constexpr (StateNumber<V>) write_numbers(name, {}, std::array{value});
    else write_numbers(name, {std::ssize(value)}, value);
  }

  template <class Numbers>
  void write_numbers(const std::string& name, const Shape& shape, const Numbers& numbers) {
    using Stored = StoredNumber<typename Numbers::value_type>;
    tensors.push_back({name, Tensor<Stored>::from(shape, std::vector<Stored>(numbers.begin(), numbers.end()))});
  }
};

/// Gathers what a load will change, so that nothing changes unless everything fits.
class StateReader {
 public:
  static constexpr std::string_view op = "TrainingState::load";

  NamedTensors targets;
  std::vector<std::function<void()>> assignments;  // which do not throw

  explicit StateReader(const Path& path) : path_(path), file_(op, path) {
    const auto version = file_.metadata().find(state_version_key);
    if (version == file_.metadata().end()) reject("this is not a training state; load_safetensors reads plain weights");
    if (version->second != state_version)
      reject("the format version is ", version->second, ", but this library reads version ", state_version);
  }

  bool has_text(const std::string& name) const { return file_.metadata().contains(state_text_prefix + name); }

  template <StateValue V>
  V read(const std::string& name) {
    if constexpr (std::same_as<V, std::string>) {
      if (!has_text(name)) reject("the text ", std::quoted(name), " is missing");
      return file_.metadata().at(state_text_prefix + name);
    } else if constexpr (StateNumber<V>) {
      return numbers<V>(name, 0)[0];
    } else {
      return numbers<typename V::value_type>(name, 1);
    }
  }

  template <class B>
  void finish() const {
    const auto is_value = [&](std::string_view name) { return values_.contains(name); };
    file_.load_into<B>(targets, {.convert = false, .ignore = is_value});
    for (const auto& assign : assignments) assign();
  }

  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    fail(op, path_, ": ", parts...);
  }

 private:
  template <StateNumber V>
  std::vector<V> numbers(const std::string& name, int rank) {
    using Stored = StoredNumber<V>;
    if (file_.dtype(name) != dtype_of<Stored> || file_.shape(name).size() != rank)
      reject(std::quoted(name), " should be ", rank == 0 ? "one " : "a list of ", dtype_of<Stored>);
    values_.insert(name);
    std::vector<V> values;
    for (const Stored stored : file_.get<Stored>(name).to_vector()) {
      values.push_back(static_cast<V>(stored));
      if (std::integral<V> && static_cast<Stored>(values.back()) != stored)
        reject(std::quoted(name), " holds ", stored, ", which does not fit its variable");
    }
    return values;
  }

  Path path_;
  Safetensors file_;
  std::set<std::string, std::less<>> values_;  // the tensors that `numbers` has read
};

}  // namespace io

/// The list of a run's variables, which it refers to and which must outlive it. `B` is the backend of any tensors
/// that are not on the CPU.
template <class B = Cpu>
class TrainingState {
 public:
  /// A model, an optimizer or a tensor: anything that `state` lists. An optimizer holds its schedule's position.
  template <class M>
    requires Module<M> || AnyOperand<M>
  TrainingState& add(const std::string& name, M& part) {
    return add_tensors(name, [&part] { return state(part); });
  }

  /// Just these tensors: `parameters(model)` leaves a frozen model's weights out of the file.
  TrainingState& add(const std::string& name, const NamedTensors& tensors) {
    return add_tensors(name, [tensors] { return tensors; });
  }

  /// A number, a string, or a vector of numbers, whose length may change.
  template <io::StateValue V>
  TrainingState& add(const std::string& name, V& value) {
    return add_part(
        name, [name, &value](io::StateWriter& out) { out.write(name, value); },
        [name, &value](io::StateReader& in) { assign_later(in, value, in.read<V>(name)); });
  }

  TrainingState& add(const std::string& name, Rng& rng) {
    const std::string seed = name + ".seed", draw = name + ".draw";
    return add_part(
        name, [=, &rng](io::StateWriter& out) { out.write(seed, rng.state().seed), out.write(draw, rng.state().draw); },
        [=, &rng](io::StateReader& in) {
          assign_later(in, rng, Rng(RandomKey{in.read<std::uint64_t>(seed), in.read<std::uint64_t>(draw)}));
        });
  }

  /// The position. The batches must be the same ones, though ranks may share them out differently.
  TrainingState& add(const std::string& name, Batcher& batcher) {
    const BatcherOptions& options = batcher.options();
    require(name + ".items", batcher.items()).require(name + ".batch_size", options.batch_size * options.ranks);
    require(name + ".seed", options.seed).require(name + ".shuffle", options.shuffle);
    require(name + ".drop_last", options.drop_last);
    return add_part(
        name, [name, &batcher](io::StateWriter& out) { out.write(name + ".position", batcher.position()); },
        [name, &batcher](io::StateReader& in) {
          Batcher moved = batcher;
          moved.seek(in.read<Index>(name + ".position"));
          assign_later(in, batcher, moved);
        });
  }

  TrainingState& add(const std::string& name, LossHistory& history) {
    const auto key = [name](std::size_t i, const char* field) { return name + '.' + std::to_string(i) + field; };
    const auto save = [key, &history](io::StateWriter& out) {
      for (std::size_t i = 0; const auto& [title, steps, values] : history.series()) {
        out.write(key(i, ".name"), title), out.write(key(i, ".steps"), steps), out.write(key(i, ".values"), values);
        ++i;
      }
    };
    const auto load = [key, &history](io::StateReader& in) {
      LossHistory loaded;
      for (std::size_t i = 0; in.has_text(key(i, ".name")); ++i) {
        const auto title = in.read<std::string>(key(i, ".name"));
        const auto steps = in.read<std::vector<Index>>(key(i, ".steps"));
        const auto values = in.read<std::vector<double>>(key(i, ".values"));
        if (steps.size() != values.size()) in.reject(std::quoted(key(i, "")), " needs one value for each step");
        for (std::size_t j = 0; j < steps.size(); ++j) loaded.add(steps[j], values[j], title);
      }
      assign_later(in, history, std::move(loaded));
    };
    return add_part(name, save, load);
  }

  /// A setting, such as the learning rate, that `load` does not restore but refuses to see changed.
  template <io::StateNumber V>
  TrainingState& require(const std::string& name, V setting) {
    return add_setting(name, setting);
  }
  TrainingState& require(const std::string& name, const std::string& setting) { return add_setting(name, setting); }

  /// Atomic and durable.
  void save(const std::filesystem::path& path) const {
    io::StateWriter out;
    for (const Part& part : parts_) part.save(out);
    io::save<B>("TrainingState::save", path, out.tensors, out.metadata, {});
  }

  /// Restores every variable, or throws and changes none.
  void load(const std::filesystem::path& path) const {
    io::StateReader in(path);
    for (const Part& part : parts_) part.load(in);
    in.finish<B>();
  }

 private:
  struct Part {
    std::string name;
    std::function<void(io::StateWriter&)> save;
    std::function<void(io::StateReader&)> load;
  };

  TrainingState& add_part(const std::string& name, decltype(Part::save) save, decltype(Part::load) load) {
    if (name.empty() || std::ranges::count(parts_, name, &Part::name) > 0)
      fail("TrainingState", "each part needs a name of its own, which ", std::quoted(name), " is not");
    parts_.push_back({name, std::move(save), std::move(load)});
    return *this;
  }

  TrainingState& add_tensors(const std::string& name, const std::function<NamedTensors()>& list) {
    const auto append = [=](NamedTensors& all) {
      for (const auto& [path, x] : list()) all.push_back({detail::join_path(name, path), x});
    };
    return add_part(
        name, [=](io::StateWriter& out) { append(out.tensors); }, [=](io::StateReader& in) { append(in.targets); });
  }

  template <class V>
  TrainingState& add_setting(const std::string& name, const V& setting) {
    const auto text_of = [](const V& value) {
      if constexpr (Wide<V>) return detail::shortest_text(value);
      else return detail::join({value});
    };
    const auto compare = [=](io::StateReader& in) {
      const V saved = in.read<V>(name);
      if (saved != setting)
        in.reject(name, " was ", text_of(saved), " in the saved run, but is now ", text_of(setting));
    };
    return add_part(name, [=](io::StateWriter& out) { out.write(name, setting); }, compare);
  }

  template <class V>
  static void assign_later(io::StateReader& in, V& variable, V value) {
    in.assignments.emplace_back([&variable, value = std::move(value)]() mutable { variable = std::move(value); });
  }

  std::vector<Part> parts_;
};

}  // namespace pullback
