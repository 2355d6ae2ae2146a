#include "core/onnx/decisions.h"

#include <cmath>
#include <unordered_map>
#include <utility>

#include "core/error.h"
#include "core/text/line_reader.h"

namespace lowtide {
namespace {

constexpr Bytes kMaxScratch = Bytes{1} << 48;

std::string flags_text(const std::vector<bool>& flags) {
  std::string text;
  for (const bool flag : flags) text += flag ? '1' : '0';
  return quote(text);
}

std::vector<bool> read_flags(LineReader& in) {
  std::vector<bool> flags;
  for (const char digit : in.quoted()) {
    if (digit != '0' && digit != '1') throw GraphError("expected a 0 or a 1 for each output");
    flags.push_back(digit == '1');
  }
  return flags;
}

std::string record_text(const Record& record) {
  std::string nodes;
  for (const std::string& node : record.nodes) nodes += (nodes.empty() ? "" : ", ") + quote(node);
  std::string parameters;
  for (const auto& [name, value] : record.parameters) {
    parameters += (parameters.empty() ? "" : ", ") + quote(name) + '=' + quote(value);
  }
  return "record " + quote(record.action) + " [" + nodes + ']' +
         (parameters.empty() ? "" : " {" + parameters + '}');
}

Record read_record(LineReader& in) {
  Record record{.action = in.quoted()};
  in.expect("[");
  record.nodes = in.list("]", [&] { return in.quoted(); });
  if (!in.accept("{")) return record;
  const auto parameters = in.list("}", [&] {
    std::string name = in.quoted();
    in.expect("=");
    return std::pair(std::move(name), in.quoted());
  });
  record.parameters.insert(parameters.begin(), parameters.end());
  return record;
}

Measurement read_cost(LineReader& in) {
  const double seconds = as_double(in.number());
  const Number scratch = in.number();
  const auto* bytes = std::get_if<std::int64_t>(&scratch);
  if (!std::isfinite(seconds) || seconds < 0 || bytes == nullptr || *bytes < 0 ||
      *bytes > kMaxScratch) {
    throw GraphError("expected a time and a number of bytes");
  }
  return {seconds, *bytes};
}

void read_item(LineReader& in, Decisions& decisions) {
  if (in.accept("record")) {
    decisions.records.push_back(read_record(in));
  } else if (in.accept("forward")) {
    decisions.forward.push_back(in.quoted());
  } else if (in.accept("backward")) {
    decisions.backward.push_back(in.quoted());
  } else if (in.accept("offload")) {
    NamedTransfer& transfer = decisions.transfers.emplace_back(NamedTransfer{in.quoted()});
    for (std::size_t* at : {&transfer.store, &transfer.release, &transfer.fetch}) *at = in.index();
  } else if (in.accept("size")) {
    const std::string name = in.word();
    in.expect("=");
    decisions.sizes[name] = in.number();
  } else if (in.accept("usage")) {
    Usage& usage = decisions.usage.emplace();
    in.expect("seeded");
    usage.seeded = read_flags(in);
    in.expect("held");
    usage.held = read_flags(in);
    usage.accumulating = in.accept("accumulating");
  } else {
    in.expect("cost");
    const std::string name = in.quoted();
    decisions.costs[name] = read_cost(in);
  }
}

}  // namespace

std::vector<std::string> run_names(const Graph& graph) {
  std::vector<std::string> names;
  std::unordered_map<std::string, int> counts;
  for (const Node& node : graph.nodes) {
    std::string& name = names.emplace_back(node.op);
    for (const ValueId value : defined_values(node)) name += ' ' + graph.values[value].name;
    if (name == node.op) name += " #" + std::to_string(counts[node.op]++);
  }
  return names;
}

void set_schedule(Decisions& decisions, const Graph& graph, const Schedule& schedule) {
  const std::vector<std::string> names = run_names(graph);
  decisions.forward.clear();
  decisions.backward.clear();
  for (std::size_t at = 0; at < schedule.runs.size(); ++at) {
    (at < schedule.backward_begin ? decisions.forward : decisions.backward)
        .push_back(names[schedule.runs[at]]);
  }
  decisions.transfers.clear();
  for (const auto& [storage, store, release, fetch] : schedule.transfers) {
    decisions.transfers.push_back({graph.values[storage].name, store, release, fetch});
  }
}

void set_costs(Decisions& decisions, const Graph& graph, const std::vector<double>& seconds,
               const std::vector<Bytes>& scratch) {
  const std::vector<std::string> names = run_names(graph);
  decisions.costs.clear();
  for (NodeId n = 0; std::cmp_less(n, names.size()); ++n) {
    if (!graph.is_view(n)) decisions.costs[names[n]] = {seconds[n], scratch[n]};
  }
}

Measurements known_costs(const Decisions& decisions, const Graph& graph) {
  const std::vector<std::string> names = run_names(graph);
  Measurements known;
  for (NodeId n = 0; std::cmp_less(n, names.size()); ++n) {
    const auto found = decisions.costs.find(names[n]);
    if (found != decisions.costs.end()) known.emplace(n, found->second);
  }
  return known;
}

std::string to_text(const Decisions& decisions) {
  std::string out = concat("decisions ", kDecisionsVersion, '\n');
  for (const Record& record : decisions.records) out += record_text(record) + '\n';
  for (const std::string& name : decisions.forward) out += "forward " + quote(name) + '\n';
  for (const std::string& name : decisions.backward) out += "backward " + quote(name) + '\n';
  for (const auto& [storage, store, release, fetch] : decisions.transfers) {
    out += "offload " + quote(storage);
    for (const std::size_t at : {store, release, fetch}) out += ' ' + std::to_string(at);
    out += '\n';
  }
  for (const auto& [name, size] :
       std::map<std::string, Number>(decisions.sizes.begin(), decisions.sizes.end())) {
    out += "size " + name + " = " + number_text(size) + '\n';
  }
  if (const std::optional<Usage>& usage = decisions.usage) {
    out += "usage seeded " + flags_text(usage->seeded) + " held " + flags_text(usage->held) +
           (usage->accumulating ? " accumulating\n" : "\n");
  }
  for (const auto& [name, cost] : decisions.costs) {
    out += "cost " + quote(name) + ' ' + real_text(cost.seconds) + ' ' +
           std::to_string(cost.scratch) + '\n';
  }
  return out + "end\n";
}

Decisions parse_decisions(std::string_view text, std::size_t first_line) {
  Decisions decisions;
  bool has_begun = false;
  bool has_ended = false;
  const auto read = [&](LineReader& in) {
    if (has_ended) throw GraphError("expected nothing after the end");
    if (!std::exchange(has_begun, true)) {
      in.expect("decisions");
      check_format_version("list of decisions", in.index(), kDecisionsVersion);
    } else if (in.accept("end")) {
      has_ended = true;
    } else {
      read_item(in, decisions);
    }
  };
  for_each_line(text, read, first_line);
  if (!has_ended) throw GraphError("the list of decisions is cut short");
  return decisions;
}

}  // namespace lowtide
