// Work that is captured once and replayed with one launch.
#pragma once

#include <concepts>
#include <pullback/backend/cuda/refreshed.hpp>

namespace pullback::cuda {

/// The device work of one call of a function. Each replay does what another call would, as long as the function would
/// take the same path with the same shapes, on the same tensors. Those that it only reads must outlive the graph. Host
/// values are frozen, but for the generators' keys and the optimizers' rates.
class Graph {
 public:
  /// Runs `f` on the host, but none of its work on the device. `generators` are those that it draws from: they are
  /// left as they were, advance with each replay, and must outlive the graph. No other thread may use the backend until
  /// this returns.
  template <std::invocable F, std::same_as<Rng>... Generators>
  explicit Graph(const F& f, Generators&... generators) : generators_{Generator{&generators, generators.state()}...} {
    capture([&] { f(); });
  }

  /// Queues the work.
  void replay() const {
    if (is_capturing()) fail("graph", "cannot replay while a graph is being captured");
    try {
      const Scratch<std::byte> values(static_cast<Index>(capture_.refilled_bytes));
      for (const auto& [offset, fill] : capture_.refills) fill(values.data() + offset);
      upload(values.data(), capture_.refilled->data, capture_.refilled_bytes);
      recording_.launch();
    } catch (...) {
      ++late_errors;  // optimizers have counted steps that will not be taken
      throw;
    }
    for (const Generator& generator : generators_) *generator.rng = Rng(ahead(*generator.rng, generator.draws));
    for (const Counted<Storage>& storage : kept_) ++storage->version;
  }

 private:
  struct Generator {
    Rng* rng;
    RandomKey first;          // as the capture began
    std::uint64_t draws = 0;  // in one call

    bool gave(RandomKey key) const { return key.seed == first.seed && key.draw - first.draw < draws; }
  };

  struct Seen {
    Counted<Storage> storage;
    std::uint64_t version;
  };

  static RandomKey ahead(const Rng& rng, std::uint64_t draws) {
    const RandomKey key = rng.state();
    return {key.seed, key.draw + draws};
  }

  /// In order of address.
  static std::vector<Seen> all_storages() {
    const std::lock_guard lock(live_storages().mutex);
    std::vector<Seen> seen;
    seen.reserve(live_storages().all.size());
    for (Storage* storage : live_storages().all) {
      ++storage->references;
      seen.push_back({Counted(storage), storage->version});
    }
    return seen;
  }

  void capture(const std::function<void()>& f) {
    wait();
    capture_.refilled = allocate(Capture::most_refilled_bytes);
    const std::vector<Seen> before = all_storages();  // holding them, so that none is freed or taken for a temporary
    const auto finish = [&] {
      current_capture = nullptr;
      for (Generator& generator : generators_) generator.draws = generator.rng->state().draw - generator.first.draw;
      for (const Generator& generator : generators_) *generator.rng = Rng(generator.first);
    };
    current_capture = &capture_;
    try {
      recording_ = Recording(f);
    } catch (...) {
      finish();
      throw;
    }
    finish();
    for (const auto& [offset, key] : capture_.keys) capture_.refills.push_back({offset, refill_for(key)});
    keep_changed(before);
  }

  std::function<void(std::byte*)> refill_for(RandomKey key) const {
    const auto gave = [key](const Generator& generator) { return generator.gave(key); };
    if (const auto givers = std::ranges::count_if(generators_, gave); givers != 1)
      fail("graph", "each random key must come from one of the generators that follow the function, as in ",
           "Graph(f, rng), or every replay would repeat it; but one of seed ", key.seed, " comes from ", givers);
    const Generator& giver = *std::ranges::find_if(generators_, gave);
    return [rng = giver.rng, place = key.draw - giver.first.draw](std::byte* to) {
      new (to) RandomKey(ahead(*rng, place));
    };
  }

  /// Keeps the storages that the function made and left, wrote to, or let go of.
  void keep_changed(const std::vector<Seen>& before) {
    const auto address = [](const Seen& seen) { return seen.storage.get(); };
    for (Seen& now : all_storages()) {
      const auto then = std::ranges::lower_bound(before, address(now), {}, address);
      const bool is_new = then == before.end() || address(*then) != address(now);
      const bool is_let_go = now.storage->references == 2;  // to the two lists
      if (is_new || is_let_go || then->version != now.version) kept_.push_back(std::move(now.storage));
    }
  }

  std::vector<Generator> generators_;
  Capture capture_;
  std::vector<Counted<Storage>> kept_;  // each replay counts as a write to them
  Recording recording_;
};

}  // namespace pullback::cuda
