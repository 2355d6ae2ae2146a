#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "recompute/chunking/regions.h"
#include "recompute/cost/cost_model.h"
#include "recompute/step/cost_source.h"

namespace lowtide {

// The values of the symbols that some tensor's size depends on.
using SizeKey = std::vector<Number>;

// The variants of one captured graph that have been asked for, each with what is known of its
// costs.
class VariantSet {
 public:
  struct Member {
    std::shared_ptr<const Variant> variant;
    std::size_t order = 0;           // Its place among the chunkings for which it was first made.
    std::optional<CostModel> costs;  // Absent until it has been measured.
    std::set<SizeKey> measured;
  };

  // `captured` is simplified, and must outlive this.
  VariantSet(const Graph& captured, PipelineOptions options);

  [[nodiscard]] const PipelineOptions& options() const { return options_; }
  [[nodiscard]] const Member& whole() const { return members_.front(); }
  [[nodiscard]] Member& whole() { return members_.front(); }
  [[nodiscard]] std::deque<Member>& members() { return members_; }
  [[nodiscard]] const Member& member(const Variant& variant) const;
  Member& member(const Variant& variant);
  // Makes it if it is new.
  Member& chunked(const std::vector<Record>& chunks, std::size_t order);

  // Empty where the options rule chunking out.
  [[nodiscard]] const std::vector<WideRegion>& regions() const;
  [[nodiscard]] SizeKey key_of(const Bindings& sizes) const;

  void measure(Member& member, const Bindings& sizes, CostSource& source);
  // Adds what a real step of one variant has measured to the costs of all, now and later.
  void add_step_measurements(const Variant& source, const Bindings& sizes,
                             const Measurements& measurements);
  // Before it is measured, these are the roofline's.
  [[nodiscard]] static CostTable costs_at(const Member& member, const Bindings& sizes);

 private:
  struct StepMeasurements {
    const Variant* source;
    Bindings sizes;
    Measurements measurements;
  };

  static void apply(const StepMeasurements& step, Member& member);

  const Graph& captured_;
  PipelineOptions options_;
  std::deque<Member> members_;
  std::set<std::string> size_symbols_;
  mutable std::optional<std::vector<WideRegion>> regions_;
  std::optional<StepMeasurements> latest_step_;
};

}  // namespace lowtide
