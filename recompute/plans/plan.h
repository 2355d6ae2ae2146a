#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/error.h"
#include "core/ir/record.h"

// What a user asks to have recomputed, before it meets a graph. docs/plans.md gives both forms.
namespace lowtide {

// Version 2 adds "segments". A plan without them is written as version 1.
inline constexpr int kPlanVersion = 3;
inline constexpr int kMaxLevel = 2;
inline constexpr std::size_t kMaxPlanBytes = std::size_t{16} << 20;
inline constexpr int kMaxPlanDepth = 64;

// A plan that cannot be read or applied. what() is "file:line:column: cause".
class PlanError : public Error {
 public:
  PlanError(std::string file, int line, int column, std::string cause);

  [[nodiscard]] const std::string& file() const { return file_; }
  // Both count from 1, and are 0 where the fault has no position. Columns count characters.
  [[nodiscard]] int line() const { return line_; }
  [[nodiscard]] int column() const { return column_; }
  [[nodiscard]] const std::string& cause() const { return cause_; }

 private:
  std::string file_;
  int line_;
  int column_;
  std::string cause_;
};

// The numbers are ONNX Runtime's.
enum class Strategy : std::uint8_t {
  kOff = 0,
  kRecompute = 1,
  kCompromise = 2,  // May stop at a widening cast, and keep its narrow input.
};

// One entry of ONNX Runtime's form: "BiasGelu+:1:-1".
struct ClusterRequest {
  static constexpr std::int64_t kAll = -1;

  std::string id;
  Strategy strategy = Strategy::kRecompute;
  std::int64_t count = kAll;  // The first so many occurrences, in forward order.

  [[nodiscard]] std::string text() const;
  bool operator==(const ClusterRequest&) const = default;
};

// Which of a rule's matches it applies to. They are numbered from 0 in forward order.
namespace occurrence {
struct All {
  bool operator==(const All&) const = default;
};
struct First {
  std::int64_t count = 0;
  bool operator==(const First&) const = default;
};
struct Last {
  std::int64_t count = 0;
  bool operator==(const Last&) const = default;
};
using Indices = std::vector<std::int64_t>;  // Negative ones count from the end.
}  // namespace occurrence
using Occurrences =
    std::variant<occurrence::All, occurrence::First, occurrence::Last, occurrence::Indices>;

enum class Action : std::uint8_t { kRecompute, kKeep, kOffload };

// Selects what lies in one of `modules` and is one of `ops`, `python_ops` or `id`. Leaving out
// either half leaves it open.
struct Rule {
  Action action = Action::kRecompute;
  std::vector<std::string> modules;     // Globs over module paths.
  std::vector<std::string> ops;         // ATen names, ONNX Runtime's names, or origins.
  std::vector<std::string> python_ops;  // Names of autograd.Functions.
  std::string id;                       // A cluster id. Excludes `ops` and `python_ops`.
  Occurrences occurrences;
  bool operator==(const Rule&) const = default;
};

// The nodes from `first` to `last` inclusive, numbered by their place in the captured schedule.
struct RunRange {
  std::int64_t first = 0;
  std::int64_t last = 0;
  bool operator==(const RunRange&) const = default;
};

// A Transfer. Its storage is one of the results of a node that is numbered as in RunRange.
struct PinnedTransfer {
  std::int64_t node = 0, result = 0, store = 0, release = 0, fetch = 0;
  bool operator==(const PinnedTransfer&) const = default;
};

// A schedule written out in full. It holds for one graph only.
struct PinnedSchedule {
  std::string fingerprint;
  std::vector<RunRange> forward, backward;
  std::vector<PinnedTransfer> offload;
  std::vector<Record> records;  // They make that graph from the captured one.
  bool operator==(const PinnedSchedule&) const = default;
};

struct SegmentPlan;

struct Plan {
  // ONNX Runtime's form. Each id is here once; a plan that has any has nothing else.
  std::vector<ClusterRequest> clusters;
  bool is_ort_form = false;  // Even without an id.

  // Lowtide's form.
  std::string description;
  int layerwise = 0;        // The level that the rules amend.
  std::vector<Rule> rules;  // A later one overrides an earlier one.
  std::optional<PinnedSchedule> schedule;
  // Of a step that is not one graph. A segment that is named here follows its own plan alone.
  std::vector<SegmentPlan> segments;
  std::vector<std::int64_t> checkpoints;  // The groups of segments to checkpoint, by their numbers.
  std::vector<std::string> streamed;  // The weights whose home is the host, under `total_memory`.

  std::string source = "<plan>";      // Where it was read from, for messages.
  std::vector<std::string> warnings;  // From reading it.
};

struct SegmentPlan {
  std::string name;
  Plan plan;
};

// All three throw PlanError.
Plan read_plan_file(const std::string& path);
// `bytes` is JSON in either form, or ONNX Runtime's inline string, in UTF-8 or UTF-16.
Plan parse_plan(std::string_view bytes, const std::string& source_name);
// Takes a file's path, JSON text or an inline string.
Plan load_plan(const std::string& path_or_text);

// Text that parses to the same plan, in the form that the plan has.
std::string to_json(const Plan& plan);

}  // namespace lowtide
