#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "orttraining/session/variant.h"
#include "recompute/chunking/regions.h"

namespace lowtide {

// One call, in the terms of the captured graph.
struct Request {
  Bindings sizes;  // Those that are known. Each variant completes them.
  Usage usage;
  std::vector<bool> built;  // By output: if it is lazy, the caller computes all of it.
  const std::vector<c10::IValue>* inputs = nullptr;
  bool is_new = false;    // No such call has been planned lately.
  bool is_roomy = false;  // Far below the limit, a rough workspace at other sizes does no harm.
  bool has_new_kernels = false;  // What was measured at other sizes says nothing about these.
  Bytes workspace = 0;           // What a product is known to take before it is measured.
};

struct Pick {
  Variant* variant = nullptr;
  Choice choice;  // Its peak includes the lazy outputs that are built.
};

// A captured graph whole and chunked in several ways, and the choice among these for each call.
// A chunked variant is made when a budget first calls for it, and lives as long as this does.
class Variants {
 public:
  // `captured` is simplified, and must outlive this.
  Variants(const Graph& captured, PipelineOptions options, std::shared_ptr<Host> host,
           std::shared_ptr<Offloader> offloader);

  [[nodiscard]] Variant& whole() const { return *made_.front(); }

  // Measures the whole variant if that is due, unless doing so could take more than `bytes`.
  void measure_whole(const Request& request, Bytes bytes);
  // Measures each variant again when it is next considered. False if each already was since the
  // latest measure_whole().
  bool doubt_costs();
  // Tells every variant what a step of `source` has measured.
  void learn(const Variant& source, const Bindings& sizes, const Measurements& measurements);

  // The fastest that fits, and of equals the one with the fewest chunks. If none fits, the
  // smallest.
  Pick choose(const Request& request, Bytes bytes);
  // Throws BudgetError if nothing fits `limit.hard`.
  void require_fit(const Request& request, Limit limit);
  // Peak bytes and seconds, from the smallest feasible budget up.
  std::vector<std::pair<Bytes, double>> curve(const Request& request, int points);

 private:
  struct Decision {
    Usage usage;
    std::vector<bool> built;
    Bytes unoptimized = 0, bytes = 0;
    Variant* variant = nullptr;
  };

  struct Lesson {
    const Variant* source;
    Bindings sizes;
    Measurements measurements;
  };

  const std::vector<WideRegion>& regions();
  // The records of each variant, from none up.
  std::vector<std::vector<Record>> ladder(const Request& request);
  Variant& variant_for(const std::vector<Record>& chunks);
  void refresh(Variant& variant, const Request& request);
  void teach(Variant& variant, const Lesson& lesson) const;
  bool skipping_pays(const Request& request);
  Pick plan(Variant& variant, const Request& request, Bytes bytes);
  Pick repeat_decision(const Request& request, Bytes unoptimized, Bytes bytes);
  Pick fastest(const Request& request, Bytes bytes);
  Pick smallest(const Request& request, Bytes bytes);

  const Graph& captured_;
  PipelineOptions options_;
  std::shared_ptr<Host> host_;
  std::shared_ptr<Offloader> offloader_;
  std::vector<std::unique_ptr<Variant>> made_;
  std::optional<std::vector<WideRegion>> regions_;
  std::optional<double> scored_;  // The share of the first call's labels that its loss counted.
  std::optional<Lesson> lesson_;
  std::deque<Decision> decisions_;
  std::vector<const Variant*> fresh_, considered_;  // Since measure_whole().
  bool doubted_ = false;
};

}  // namespace lowtide
