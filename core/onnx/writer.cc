#include <algorithm>
#include <protozero/pbf_writer.hpp>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/error.h"
#include "core/onnx/saved_graph.h"
#include "core/onnx/schema.h"
#include "core/text/graph_text.h"

namespace lowtide {
namespace {

// A protobuf message. Unlike protozero's nested writers, it keeps a field that is empty.
class MessageWriter {
 public:
  MessageWriter& add(std::uint32_t field, std::string_view bytes) {
    if (std::ssize(bytes_) + std::ssize(bytes) > kMaxGraphFileBytes - 16) {
      throw GraphError("the graph is too large for ONNX");
    }
    protozero::pbf_writer(bytes_).add_bytes(field, bytes.data(), bytes.size());
    return *this;
  }
  MessageWriter& add(std::uint32_t field, const MessageWriter& inner) {
    return add(field, inner.bytes_);
  }
  MessageWriter& add(std::uint32_t field, std::int64_t number) {
    protozero::pbf_writer(bytes_).add_int64(field, number);
    return *this;
  }
  MessageWriter& add_entry(std::uint32_t field, std::string_view key, std::string_view value) {
    return add(field, MessageWriter().add(onnx::entry::kKey, key).add(onnx::entry::kValue, value));
  }
  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// "aten", "add" and "Tensor".
struct OpName {
  explicit OpName(std::string_view op) {
    for (std::string_view* part : {&space, &type}) {
      *part = op.substr(0, op.find('.'));
      op.remove_prefix(std::min(part->size() + 1, op.size()));
    }
    overload = op;
    if (type.empty()) std::swap(space, type);
  }
  std::string_view space, type, overload;
};

class UniqueNames {
 public:
  std::string operator()(const std::string& wanted) {
    std::string name = wanted;
    while (!taken_.insert(name).second) name = wanted + '_' + std::to_string(++repeats_[wanted]);
    return name;
  }

 private:
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, int> repeats_;
};

// What the graph and its bodies have in common.
struct Shared {
  UniqueNames unique;
  std::set<std::string> domains;
};

class GraphWriter {
 public:
  GraphWriter(const Graph& graph, Shared& shared, const std::string& prefix,
              text::Declarations inherited)
      : graph_(graph),
        shared_(shared),
        inherited_(std::move(inherited)),
        names_(graph.values.size()) {
    const std::vector<std::string> inputs = onnx_input_names(graph);
    for (std::size_t i = 0; i < inputs.size(); ++i) name(graph.inputs[i].value, prefix + inputs[i]);
    for (std::size_t k = 0; k < graph.outputs.size(); ++k) {
      const auto [value, updates] = graph.outputs[k];
      name(value,
           prefix + (updates == kNone ? concat("output_", k) : inputs[updates] + ".updated"));
    }
    for (ValueId v = 0; std::cmp_less(v, names_.size()); ++v)
      name(v, prefix + graph.values[v].name);
    for (const Symbol& symbol : graph.symbols) {
      if (!symbol.label.empty()) labels_.emplace(symbol.name, Expr::symbol(symbol.label));
    }
  }

  MessageWriter write(std::string_view title, std::span<const Weight> weights) {
    using namespace onnx::graph;
    MessageWriter out;
    out.add(kName, title);
    out.add_entry(kMetadata, onnx::kDeclarationsKey, text::declarations(graph_, inherited_));
    for (const Input& input : graph_.inputs) {
      out.add(kInputs,
              info(input.value)
                  .add_entry(onnx::value::kMetadata, onnx::kInputKey, text::input(graph_, input)));
    }
    for (const auto& [value, updates] : graph_.outputs) {
      const std::string role = updates == kNone ? "" : "updates " + std::to_string(updates);
      out.add(kOutputs, info(value).add_entry(onnx::value::kMetadata, onnx::kOutputKey, role));
    }
    for (NodeId n = 0; std::cmp_less(n, graph_.nodes.size()); ++n) write_node(out, n);
    for (const Weight& weight : weights) out.add(kInitializers, initializer(weight));
    return out;
  }

 private:
  void name(ValueId value, const std::string& wanted) {
    if (names_[value].empty()) names_[value] = shared_.unique(wanted);
  }

  // For viewers and checkers. The reader takes types from the text, which also has the strides.
  [[nodiscard]] MessageWriter type_of(const Value& value) const {
    using namespace onnx::type;
    if (value.kind == ValueKind::kContext) {
      return MessageWriter().add(
          kOpaque,
          MessageWriter().add(kOpaqueDomain, onnx::kOwnDomain).add(kOpaqueName, "context"));
    }
    std::string_view dtype = value.dtype;
    if (value.kind == ValueKind::kScalar) {
      const auto symbol = std::ranges::find(graph_.symbols, value.name, &Symbol::name);
      dtype = std::holds_alternative<double>(symbol->hint) ? "float64" : "int64";
    }
    MessageWriter shape;
    for (const Expr& size : value.shape) {
      const std::optional<std::int64_t> fixed = size.as_integer();
      shape.add(kDimensions,
                fixed ? MessageWriter().add(kSize, *fixed)
                      : MessageWriter().add(kSymbolicSize, size.substitute(labels_).text()));
    }
    return MessageWriter().add(
        kTensor, MessageWriter().add(kElement, onnx::element_type(dtype)).add(kShape, shape));
  }

  [[nodiscard]] MessageWriter info(ValueId value, std::string_view other_name = {}) const {
    return MessageWriter()
        .add(onnx::value::kName, other_name.empty() ? names_[value] : other_name)
        .add(onnx::value::kType, type_of(graph_.values[value]));
  }

  void write_node(MessageWriter& graph, NodeId n) {
    using namespace onnx::node;
    const Node& node = graph_.nodes[n];
    const std::string title = onnx_node_name(graph_, n);
    MessageWriter out;
    const std::vector<ValueId> read = operands(node);
    for (const ValueId value : read) out.add(kInputs, names_[value]);
    const std::vector<ValueId> defined = defined_values(node);
    for (const ValueId value : defined) {
      out.add(kOutputs, names_[value]);
      graph.add(onnx::graph::kValues, info(value));
    }
    if (node.op == ops::kGradient) {
      const ValueId input = graph_.inputs[index_argument(node)].value;
      const std::string gradient = shared_.unique(names_[input] + ".grad");
      out.add(kOutputs, gradient);
      graph.add(onnx::graph::kOutputs, info(read.front(), gradient));
    } else if (read.empty() && defined.empty()) {
      out.add(kOutputs, shared_.unique(title));  // ONNX wants an input or an output.
    }
    const OpName op(node.op);
    const std::string domain =
        concat(op.space == onnx::kOwnDomain ? "" : onnx::kTorchDomain, op.space);
    shared_.domains.insert(domain);
    out.add(kName, title).add(kType, op.type).add(kDomain, domain);
    if (!op.overload.empty()) out.add(kOverload, op.overload);
    if (!node.annotation.empty()) out.add_entry(kMetadata, onnx::kAnnotationKey, node.annotation);
    write_attributes(out, node, title);
    graph.add(onnx::graph::kNodes, out);
  }

  void write_attributes(MessageWriter& out, const Node& node, const std::string& title) {
    using namespace onnx::attribute;
    const auto add = [&](std::string_view key, std::string_view content) {
      if (content.empty()) return;
      out.add(onnx::node::kAttributes,
              MessageWriter().add(kName, key).add(kString, content).add(kType, kStringType));
    };
    const text::NodeParts parts = text::node_parts(graph_, node, /*standalone=*/true);
    add("arguments", parts.arguments);
    add("results", parts.results);
    add("traits", parts.attributes);
    add("phase", node.phase == Phase::kBackward ? "backward" : "");
    if (!node.body) return;
    MessageWriter body =
        GraphWriter(node.body->graph, shared_, title + '/', inherited_).write(title, {});
    body.add_entry(onnx::graph::kMetadata, onnx::kBodyKey, text::body_header(*node.body));
    out.add(onnx::node::kAttributes,
            MessageWriter().add(kName, "body").add(kGraph, body).add(kType, kGraphType));
  }

  [[nodiscard]] MessageWriter initializer(const Weight& weight) const {
    using namespace onnx::tensor;
    const ValueId value = graph_.inputs[weight.input].value;
    MessageWriter out;
    for (const std::int64_t size : weight.shape) out.add(kDimensions, size);
    out.add(kElement, onnx::element_type(graph_.values[value].dtype)).add(kName, names_[value]);
    if (weight.location.empty()) return out.add(kRawData, weight.data);
    out.add_entry(kExternalData, "location", weight.location)
        .add_entry(kExternalData, "offset", std::to_string(weight.offset))
        .add_entry(kExternalData, "length", std::to_string(weight.length))
        .add(kLocation, kExternal);
    if (!weight.checksum.empty()) out.add_entry(kMetadata, onnx::kChecksumKey, weight.checksum);
    return out;
  }

  const Graph& graph_;
  Shared& shared_;
  text::Declarations inherited_;
  std::vector<std::string> names_;  // By value.
  std::unordered_map<std::string, Expr> labels_;
};

}  // namespace

std::string onnx_node_name(const Graph& graph, NodeId node) {
  const std::string& path = graph.module_path(node);
  return concat(path, path.empty() ? "" : "/",
                graph.nodes[node].phase == Phase::kBackward ? "backward/" : "",
                OpName(graph.nodes[node].op).type, '_', std::to_string(node));
}

std::vector<std::string> onnx_input_names(const Graph& graph) {
  std::unordered_map<std::string, std::string> labels;
  for (const Symbol& symbol : graph.symbols) labels.emplace(symbol.name, symbol.label);
  UniqueNames unique;
  std::vector<std::string> names;
  for (const Input& input : graph.inputs) {
    const Value& value = graph.values[input.value];
    const bool is_symbol = input.label.empty() && value.kind == ValueKind::kScalar;
    const std::string& label = is_symbol ? labels[value.name] : input.label;
    names.push_back(unique(label.empty() ? value.name : label));
  }
  return names;
}

std::string to_onnx(const SavedGraph& saved) {
  using namespace onnx::model;
  const Graph& graph = saved.graph;
  const bool has_title = !graph.scopes.empty() && !graph.scopes.front().type.empty();
  Shared shared;
  MessageWriter out;
  out.add(kIr, onnx::kIrVersion).add(kProducer, "lowtide");
  out.add(kDoc, "A forward and backward pass in PyTorch's ops. lowtide-run runs it.");
  out.add(kGraph, GraphWriter(graph, shared, "", {})
                      .write(has_title ? graph.scopes.front().type : "graph", saved.weights));
  out.add(kOpsets,
          MessageWriter().add(onnx::opset::kDomain, "").add(onnx::opset::kVersion, onnx::kOpset));
  for (const std::string& domain : shared.domains) {
    out.add(kOpsets,
            MessageWriter().add(onnx::opset::kDomain, domain).add(onnx::opset::kVersion, 1));
  }
  // The version comes last, so that no file that is cut between two fields passes for whole.
  out.add_entry(kMetadata, onnx::kDecisionsKey, to_text(saved.decisions));
  out.add_entry(kMetadata, onnx::kFormatKey, std::to_string(kOnnxFormatVersion));
  return out.take();
}

}  // namespace lowtide
