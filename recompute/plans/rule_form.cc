#include "recompute/plans/rule_form.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <span>

#include "core/strings.h"
#include "recompute/ort/ort_form.h"

namespace lowtide {
namespace {

// By Action.
constexpr std::array<std::string_view, 3> kActions = {"recompute", "keep", "offload"};

using Members = std::map<std::string_view, const JsonValue*>;

const JsonValue* find(const Members& members, std::string_view key) {
  const auto member = members.find(key);
  return member == members.end() ? nullptr : member->second;
}

// The items of a list; anything else stands for a list of itself.
std::span<const JsonValue> one_or_many(const JsonValue& value) {
  if (const auto* list = value.get_if<JsonValue::Array>()) return *list;
  return {&value, 1};
}

class RuleFormReader {
 public:
  explicit RuleFormReader(const PlanSource& source) : source_(source) {}

  [[nodiscard]] Plan plan(const JsonValue& root) const {
    const std::int64_t version = checked_version(root);
    std::vector<std::string_view> known{"version", "layerwise", "rules", "schedule"};
    if (version >= 2) known.insert(known.end(), {"segments", "checkpoints"});
    if (version >= 3) known.emplace_back("streamed");
    known.insert(known.end(), {"description", "$schema"});
    const Members keys = members(root, "a plan", known);
    if (const JsonValue* value = find(keys, "$schema")) string(*value, "\"$schema\"");
    Plan plan = body(keys);
    plan.streamed = names(keys, "streamed");
    if (const JsonValue* value = find(keys, "checkpoints")) {
      for (const JsonValue& item : list(*value, "\"checkpoints\"")) {
        plan.checkpoints.push_back(integer(item, "a group's number", 0));
      }
    }
    if (const JsonValue* value = find(keys, "segments")) {
      for (const JsonValue& item : list(*value, "\"segments\"")) {
        const Members own =
            members(item, "a segment", {"name", "layerwise", "rules", "schedule", "description"});
        plan.segments.push_back({string(required(item, own, "name"), "\"name\""), body(own)});
      }
    }
    return plan;
  }

 private:
  using Limits = std::numeric_limits<std::int64_t>;

  [[nodiscard]] Plan body(const Members& keys) const {
    Plan plan;
    if (const JsonValue* value = find(keys, "description")) {
      plan.description = string(*value, "\"description\"");
    }
    if (const JsonValue* value = find(keys, "layerwise")) {
      plan.layerwise = static_cast<int>(integer(*value, "\"layerwise\"", 0, kMaxLevel));
    }
    if (const JsonValue* value = find(keys, "rules")) {
      for (const JsonValue& item : list(*value, "\"rules\"")) plan.rules.push_back(rule(item));
    }
    if (const JsonValue* value = find(keys, "schedule")) plan.schedule = schedule(*value);
    return plan;
  }

  template <typename T>
  const T& expect(const JsonValue& value, std::string_view what, std::string_view kind) const {
    const T* data = value.get_if<T>();
    if (data == nullptr) {
      source_.fail(value.offset, concat(what, " must be ", kind, ", not ", value.kind()));
    }
    return *data;
  }

  const JsonValue::Array& list(const JsonValue& value, std::string_view what) const {
    return expect<JsonValue::Array>(value, what, "a list");
  }

  std::string string(const JsonValue& value, std::string_view what) const {
    return std::string(trim(expect<std::string>(value, what, "a string")));
  }

  std::int64_t integer(const JsonValue& value, std::string_view what, std::int64_t least,
                       std::int64_t most = Limits::max()) const {
    const auto number = expect<std::int64_t>(value, what, "an integer");
    if (number < least || number > most) {
      source_.fail(value.offset,
                   concat(what, " must be ", number < least ? "at least " : "at most ",
                          number < least ? least : most, ", not ", number));
    }
    return number;
  }

  Members members(const JsonValue& value, std::string_view what,
                  const std::vector<std::string_view>& known) const {
    Members found;
    for (const JsonMember& member : expect<JsonValue::Object>(value, what, "an object")) {
      const std::string_view key = trim(member.key);
      if (std::ranges::count(known, key) == 0) {
        source_.fail(member.offset, concat("unknown key ", in_quotes(key), "; ", what, " may have ",
                                           joined(known, ", ", in_quotes)));
      }
      if (!found.emplace(key, &member.value).second) {
        source_.fail(member.offset, concat("the key ", in_quotes(key), " appears twice"));
      }
    }
    return found;
  }

  const JsonValue& required(const JsonValue& object, const Members& keys,
                            std::string_view key) const {
    const JsonValue* value = find(keys, key);
    if (value == nullptr) {
      source_.fail(object.offset, concat("the key ", in_quotes(key), " is missing"));
    }
    return *value;
  }

  // Comes before all else, since a newer plan may well have keys that are unknown here.
  [[nodiscard]] std::int64_t checked_version(const JsonValue& root) const {
    for (const JsonMember& member :
         expect<JsonValue::Object>(root, "a plan", "a list or an object")) {
      if (trim(member.key) != "version") continue;
      const std::int64_t version = integer(member.value, "\"version\"", 1);
      if (version <= kPlanVersion) return version;
      source_.fail(member.value.offset, concat("the plan has version ", version,
                                               ", but this Lowtide reads up to version ",
                                               kPlanVersion, "; upgrade Lowtide"));
    }
    source_.fail(root.offset, R"(the key "version" is missing; add "version": 1)");
  }

  std::span<const JsonValue> some(const JsonValue& value, std::string_view what) const {
    const std::span<const JsonValue> items = one_or_many(value);
    if (items.empty()) source_.fail(value.offset, concat(what, " must not be an empty list"));
    return items;
  }

  std::vector<std::string> names(const Members& keys, std::string_view key) const {
    std::vector<std::string> result;
    if (const JsonValue* value = find(keys, key)) {
      const std::string what = in_quotes(key);
      for (const JsonValue& item : some(*value, what)) result.push_back(string(item, what));
    }
    return result;
  }

  Action action(const JsonValue& value) const {
    const std::string name = string(value, "\"action\"");
    const auto index = std::ranges::find(kActions, name) - kActions.begin();
    if (index < std::ssize(kActions)) return static_cast<Action>(index);
    source_.fail(value.offset, concat(R"("action" must be "recompute", "keep" or "offload", not )",
                                      in_quotes(name)));
  }

  std::string id(const JsonValue& value) const {
    std::string id = normal_id(string(value, "\"id\""));
    if (id.empty() || id.find_first_of(":,") != std::string::npos) {
      source_.fail(value.offset,
                   R"("id" must be one cluster id without strategy or count, such as "BiasGelu+")");
    }
    return id;
  }

  Occurrences occurrences(const JsonValue& value) const {
    constexpr std::string_view kWhat = "\"occurrence\"";
    if (value.get_if<JsonValue::Object>() == nullptr) {
      occurrence::Indices indices;
      for (const JsonValue& item : some(value, kWhat)) {
        indices.push_back(integer(item, kWhat, Limits::min()));
      }
      return indices;
    }
    const Members keys = members(value, kWhat, {"first", "last"});
    if (keys.size() != 1) source_.fail(value.offset, R"(give one of "first" and "last")");
    const auto& [key, number] = *keys.begin();
    const std::int64_t count = integer(*number, in_quotes(key), 0);
    if (key == "first") return occurrence::First{count};
    return occurrence::Last{count};
  }

  Rule rule(const JsonValue& value) const {
    const Members keys =
        members(value, "a rule",
                {"action", "module", "op", "python_op", "id", "occurrence", "description"});
    Rule rule{.action = action(required(value, keys, "action")),
              .modules = names(keys, "module"),
              .ops = names(keys, "op"),
              .python_ops = names(keys, "python_op")};
    const bool names_ops = !rule.ops.empty() || !rule.python_ops.empty();
    if (const JsonValue* given = find(keys, "id")) {
      if (names_ops) source_.fail(given->offset, R"("id" cannot go with "op" or "python_op")");
      rule.id = id(*given);
    } else if (!names_ops && rule.modules.empty()) {
      source_.fail(value.offset, R"(a rule needs "module", "op", "python_op" or "id")");
    }
    if (const JsonValue* given = find(keys, "occurrence")) rule.occurrences = occurrences(*given);
    if (const JsonValue* given = find(keys, "description")) string(*given, "\"description\"");
    return rule;
  }

  std::vector<RunRange> runs(const JsonValue& value, std::string_view what) const {
    std::vector<RunRange> ranges;
    for (const JsonValue& item : list(value, what)) {
      const std::span<const JsonValue> ends = one_or_many(item);
      if (item.get_if<JsonValue::Array>() != nullptr && ends.size() != 2) {
        source_.fail(item.offset, "a range of nodes must be [first, last]");
      }
      const std::int64_t first = integer(ends.front(), "a node's number", 0);
      ranges.push_back({first, integer(ends.back(), "the end of this range", first)});
    }
    return ranges;
  }

  std::vector<PinnedTransfer> transfers(const JsonValue* value) const {
    std::vector<PinnedTransfer> found;
    if (value == nullptr) return found;
    for (const JsonValue& item : list(*value, "\"offload\"")) {
      const std::span<const JsonValue> fields = one_or_many(item);
      if (fields.size() != 5) {
        source_.fail(item.offset, "a transfer must be [node, result, store, release, fetch]");
      }
      const auto field = [&](int i) { return integer(fields[i], "a transfer's field", 0); };
      found.push_back({field(0), field(1), field(2), field(3), field(4)});
    }
    return found;
  }

  std::vector<Record> records(const JsonValue* value) const {
    std::vector<Record> found;
    if (value == nullptr) return found;
    for (const JsonValue& item : list(*value, "\"records\"")) {
      const Members keys = members(item, "a record", {"action", "nodes", "with"});
      Record& record = found.emplace_back(
          Record{string(required(item, keys, "action"), "\"action\""), names(keys, "nodes")});
      const JsonValue* parameters = find(keys, "with");
      if (parameters == nullptr) continue;
      for (const JsonMember& member :
           expect<JsonValue::Object>(*parameters, "\"with\"", "an object")) {
        record.parameters[member.key] = expect<std::string>(member.value, member.key, "a string");
      }
    }
    return found;
  }

  PinnedSchedule schedule(const JsonValue& value) const {
    const Members keys =
        members(value, "\"schedule\"", {"graph", "forward", "backward", "offload", "records"});
    return {.fingerprint = string(required(value, keys, "graph"), "\"graph\""),
            .forward = runs(required(value, keys, "forward"), "\"forward\""),
            .backward = runs(required(value, keys, "backward"), "\"backward\""),
            .offload = transfers(find(keys, "offload")),
            .records = records(find(keys, "records"))};
  }

  const PlanSource& source_;
};

// The writer lays the text out itself, to give each rule one line.

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

template <typename T, typename Text>
std::string one_or_list(const std::vector<T>& items, const Text& text) {
  return items.size() == 1 ? text(items[0]) : concat('[', joined(items, ", ", text), ']');
}

std::string occurrences_text(const Occurrences& occurrences) {
  if (const auto* first = std::get_if<occurrence::First>(&occurrences)) {
    return concat("{\"first\": ", first->count, '}');
  }
  if (const auto* last = std::get_if<occurrence::Last>(&occurrences)) {
    return concat("{\"last\": ", last->count, '}');
  }
  return one_or_list(std::get<occurrence::Indices>(occurrences),
                     [](std::int64_t index) { return std::to_string(index); });
}

std::string runs_text(const std::vector<RunRange>& ranges) {
  const auto text = [](const RunRange& range) {
    return range.first == range.last ? std::to_string(range.first)
                                     : concat('[', range.first, ", ", range.last, ']');
  };
  return concat('[', joined(ranges, ", ", text), ']');
}

std::string transfers_text(const std::vector<PinnedTransfer>& transfers) {
  const auto text = [](const PinnedTransfer& t) {
    return concat('[', t.node, ", ", t.result, ", ", t.store, ", ", t.release, ", ", t.fetch, ']');
  };
  return transfers.empty() ? ""
                           : concat(",\n    \"offload\": [", joined(transfers, ", ", text), ']');
}

std::string records_text(const std::vector<Record>& records) {
  const auto text = [](const Record& record) {
    nlohmann::ordered_json object{{"action", record.action}};
    if (!record.nodes.empty()) object["nodes"] = record.nodes;
    if (!record.parameters.empty()) object["with"] = record.parameters;
    return object.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  };
  if (records.empty()) return "";
  return concat(",\n    \"records\": [\n      ", joined(records, ",\n      ", text), "\n    ]");
}

// Each key starts with a comma, and each of its lines with `line`.
std::string body_text(const Plan& plan, std::string_view line = "\n") {
  std::string text;
  if (!plan.description.empty()) text += ",\n  \"description\": " + json_string(plan.description);
  if (plan.layerwise != 0) text += concat(",\n  \"layerwise\": ", plan.layerwise);
  if (!plan.rules.empty()) {
    text += concat(",\n  \"rules\": [\n    ", joined(plan.rules, ",\n    ", rule_text), "\n  ]");
  }
  if (plan.schedule) {
    text += concat(",\n  \"schedule\": {\n    \"graph\": ", json_string(plan.schedule->fingerprint),
                   ",\n    \"forward\": ", runs_text(plan.schedule->forward),
                   ",\n    \"backward\": ", runs_text(plan.schedule->backward),
                   transfers_text(plan.schedule->offload), records_text(plan.schedule->records),
                   "\n  }");
  }
  std::string indented;
  for (const char c : text) indented += c == '\n' ? line : std::string_view(&c, 1);
  return indented;
}

}  // namespace

Plan read_rule_form(const PlanSource& source, const JsonValue& root) {
  return RuleFormReader(source).plan(root);
}

std::string rule_text(const Rule& rule) {
  std::string text =
      concat(R"({"action": ")", kActions[static_cast<std::size_t>(rule.action)], '"');
  const auto add_names = [&](std::string_view key, const std::vector<std::string>& names) {
    if (!names.empty()) text += concat(", \"", key, "\": ", one_or_list(names, json_string));
  };
  add_names("module", rule.modules);
  add_names("op", rule.ops);
  add_names("python_op", rule.python_ops);
  if (!rule.id.empty()) add_names("id", {rule.id});
  if (!std::holds_alternative<occurrence::All>(rule.occurrences)) {
    text += ", \"occurrence\": " + occurrences_text(rule.occurrences);
  }
  return text + '}';
}

std::string write_rule_form(const Plan& plan) {
  // The lowest version that has all its keys.
  int version = plan.segments.empty() && plan.checkpoints.empty() ? 1 : 2;
  if (!plan.streamed.empty()) version = 3;
  std::string text = concat("{\n  \"version\": ", version, body_text(plan));
  if (!plan.streamed.empty()) {
    text += concat(",\n  \"streamed\": [\n    ", joined(plan.streamed, ",\n    ", json_string),
                   "\n  ]");
  }
  const auto segment_text = [](const SegmentPlan& segment) {
    return concat("{\n      \"name\": ", json_string(segment.name),
                  body_text(segment.plan, "\n    "), "\n    }");
  };
  if (!plan.checkpoints.empty()) {
    const auto number = [](std::int64_t n) { return std::to_string(n); };
    text += concat(",\n  \"checkpoints\": [", joined(plan.checkpoints, ", ", number), ']');
  }
  if (!plan.segments.empty()) {
    text += concat(",\n  \"segments\": [\n    ", joined(plan.segments, ",\n    ", segment_text),
                   "\n  ]");
  }
  return text + "\n}\n";
}

}  // namespace lowtide
