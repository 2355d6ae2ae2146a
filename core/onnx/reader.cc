#include <algorithm>
#include <charconv>
#include <protozero/pbf_reader.hpp>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/error.h"
#include "core/ir/arithmetic.h"
#include "core/onnx/saved_graph.h"
#include "core/onnx/schema.h"
#include "core/text/graph_parser.h"
#include "core/text/graph_text.h"

namespace lowtide {
namespace {

using protozero::pbf_wire_type;

// A view of a protobuf message. Fields are found by scanning, so nothing is allocated for those
// that are not asked for. As in protobuf, the last of a repeated single field counts.
class MessageReader {
 public:
  explicit MessageReader(std::string_view bytes) : bytes_(bytes) {}

  template <typename Visit>
  void for_each(std::uint32_t field, const Visit& visit) const {
    protozero::pbf_reader reader(bytes_.data(), bytes_.size());
    while (reader.next(field, pbf_wire_type::length_delimited)) {
      const protozero::data_view view = reader.get_view();
      visit(std::string_view(view.data(), view.size()));
    }
  }

  [[nodiscard]] std::optional<std::string_view> find(std::uint32_t field) const {
    std::optional<std::string_view> last;
    for_each(field, [&](std::string_view found) { last = found; });
    return last;
  }

  [[nodiscard]] std::string_view text(std::uint32_t field) const {
    return find(field).value_or("");
  }

  // Packed or not. At most `limit` of them.
  [[nodiscard]] std::vector<std::int64_t> numbers(std::uint32_t field, std::size_t limit) const {
    std::vector<std::int64_t> found;
    const auto add = [&](std::int64_t number) {
      if (found.size() == limit) throw GraphError(concat("a field has over ", limit, " numbers"));
      found.push_back(number);
    };
    protozero::pbf_reader reader(bytes_.data(), bytes_.size());
    while (reader.next(field)) {
      if (reader.wire_type() == pbf_wire_type::varint) {
        add(reader.get_int64());
      } else if (reader.wire_type() == pbf_wire_type::length_delimited) {
        for (const std::int64_t number : reader.get_packed_int64()) add(number);
      } else {
        reader.skip();
      }
    }
    return found;
  }

  [[nodiscard]] std::int64_t number(std::uint32_t field) const {
    const std::vector<std::int64_t> found = numbers(field, 1);
    return found.empty() ? 0 : found.front();
  }

  // Of the messages in `field`, the last whose name or key, their first field, is `key`.
  [[nodiscard]] std::optional<MessageReader> named(std::uint32_t field,
                                                   std::string_view key) const {
    std::optional<MessageReader> last;
    for_each(field, [&](std::string_view bytes) {
      if (MessageReader(bytes).text(onnx::entry::kKey) == key) last.emplace(bytes);
    });
    return last;
  }

  [[nodiscard]] std::optional<std::string_view> entry(std::uint32_t field,
                                                      std::string_view key) const {
    const std::optional<MessageReader> found = named(field, key);
    return found ? std::optional(found->text(onnx::entry::kValue)) : std::nullopt;
  }

 private:
  std::string_view bytes_;
};

std::string shown(std::string_view name) {
  return quote(name.substr(0, 200));
}

// Runs `read`, and says in its faults what was being read.
template <typename Read>
void reading(std::string_view what, std::string_view name, const Read& read) {
  try {
    read();
  } catch (const GraphError& error) {
    throw GraphError(concat(what, ' ', shown(name), ": ", error.what()));
  }
}

template <typename Integer>
Integer whole_number(std::string_view text, std::string_view what) {
  Integer number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && end == text.data() + text.size() && number >= 0) return number;
  throw GraphError(concat("its ", what, " is ", shown(text), ", which is not a whole number"));
}

std::string op_of(const MessageReader& node) {
  std::string_view space = node.text(onnx::node::kDomain);
  const std::string_view type = node.text(onnx::node::kType);
  if (space.starts_with(onnx::kTorchDomain)) {
    space.remove_prefix(onnx::kTorchDomain.size());
  } else if (space != onnx::kOwnDomain) {
    throw GraphError(concat(shown(type), " is an ONNX op, and Lowtide runs only PyTorch's"));
  }
  const std::string_view overload = node.text(onnx::node::kOverload);
  return concat(space, space.empty() ? "" : ".", type, overload.empty() ? "" : ".", overload);
}

class GraphReader {
 public:
  GraphReader(MessageReader graph, GraphParser& parser) : graph_(graph), parser_(parser) {}

  void read() {
    for_each_line(graph_.entry(onnx::graph::kMetadata, onnx::kDeclarationsKey).value_or(""),
                  [&](LineReader& in) { parser_.read_declaration(in); });
    each("input", onnx::graph::kInputs, onnx::value::kName, &GraphReader::read_input);
    each("node", onnx::graph::kNodes, onnx::node::kName, &GraphReader::read_node);
    each("output", onnx::graph::kOutputs, onnx::value::kName, &GraphReader::read_output);
  }

  [[nodiscard]] ValueId find(std::string_view name) const {
    const auto found = ids_.find(name);
    if (found == ids_.end()) throw GraphError(concat(shown(name), " is not defined"));
    return found->second;
  }

 private:
  void each(std::string_view what, std::uint32_t field, std::uint32_t name,
            void (GraphReader::*read_one)(const MessageReader&)) {
    graph_.for_each(field, [&](std::string_view bytes) {
      const MessageReader item(bytes);
      reading(what, item.text(name), [&] { (this->*read_one)(item); });
    });
  }

  void define(std::string_view name, ValueId value) {
    if (!ids_.emplace(name, value).second) throw GraphError(shown(name) + " is defined twice");
  }

  void read_input(const MessageReader& input) {
    const auto line = input.entry(onnx::value::kMetadata, onnx::kInputKey);
    if (!line) throw GraphError(concat("it lacks the metadata ", onnx::kInputKey));
    LineReader in(*line);
    define(input.text(onnx::value::kName), parser_.read_input(in));
    in.expect_end();
  }

  void read_output(const MessageReader& output) {
    const auto line = output.entry(onnx::value::kMetadata, onnx::kOutputKey);
    if (!line) return;  // A gradient, which its node describes.
    LineReader in(*line);
    parser_.read_output(in, find(output.text(onnx::value::kName)));
    in.expect_end();
  }

  void read_node(const MessageReader& message) {
    using namespace onnx::node;
    const auto attribute = [&](std::string_view name) {
      const std::optional<MessageReader> found = message.named(kAttributes, name);
      return std::string(found ? found->text(onnx::attribute::kString) : "");
    };
    const std::string line = text::node(
        op_of(message), {attribute("results"), attribute("arguments"), attribute("traits")});
    std::vector<ValueId> read;
    message.for_each(kInputs, [&](std::string_view name) { read.push_back(find(name)); });
    LineReader in(line);
    const Phase phase = attribute("phase") == "backward" ? Phase::kBackward : Phase::kForward;
    Node& node = parser_.read_node(in, phase, read);
    in.expect_end();
    node.annotation = message.entry(kMetadata, onnx::kAnnotationKey).value_or("");

    const std::vector<ValueId> defined = defined_values(node);
    auto next = defined.begin();
    message.for_each(kOutputs, [&](std::string_view name) {
      if (next != defined.end()) define(name, *next++);
    });
    if (const std::optional<MessageReader> body = message.named(kAttributes, "body")) {
      read_body(MessageReader(body->text(onnx::attribute::kGraph)));
    }
  }

  void read_body(const MessageReader& body) {
    GraphParser parser(&parser_);
    LineReader in(body.entry(onnx::graph::kMetadata, onnx::kBodyKey).value_or(""));
    parser.read_body_header(in);
    in.expect_end();
    GraphReader(body, parser).read();
    parser.finish_body();
  }

  MessageReader graph_;
  GraphParser& parser_;
  std::unordered_map<std::string_view, ValueId> ids_;  // By ONNX name.
};

// Links are looked at when the file is opened.
void check_location(std::string_view location) {
  const std::filesystem::path path(location.substr(0, 4096));
  if (!path.empty() && path.is_relative() && path.native() == location &&
      location.find('\0') == std::string_view::npos && std::ranges::count(path, "..") == 0) {
    return;
  }
  throw GraphError(concat("its data is at ", shown(location), ", outside the model's folder"));
}

Weight read_initializer(const MessageReader& message, const Value& value) {
  using namespace onnx::tensor;
  if (value.kind != ValueKind::kTensor ||
      message.number(kElement) != onnx::element_type(value.dtype)) {
    throw GraphError("its type is not that of its input");
  }
  Weight weight{.shape = message.numbers(kDimensions, kMaxRank),
                .length = element_bytes(value.dtype)};
  if (!may_have_shape(value, weight.shape))
    throw GraphError("its sizes are not those of its input");
  for (const std::int64_t size : weight.shape)
    weight.length = checked_multiply(weight.length, size);
  Bytes stored = weight.length;
  if (message.number(kLocation) == kExternal) {
    weight.location = message.entry(kExternalData, "location").value_or("");
    check_location(weight.location);
    weight.offset =
        whole_number<Bytes>(message.entry(kExternalData, "offset").value_or("0"), "offset");
    if (const auto length = message.entry(kExternalData, "length")) {
      stored = whole_number<Bytes>(*length, "length");
    }
    weight.checksum = message.entry(kMetadata, onnx::kChecksumKey).value_or("");
  } else {
    weight.data = message.text(kRawData);
    stored = std::ssize(weight.data);
  }
  if (stored == weight.length) return weight;
  throw GraphError(concat("it has ", stored, " raw bytes, and its sizes need ", weight.length));
}

void check_is_ours(const MessageReader& model) {
  if (const auto version = model.entry(onnx::model::kMetadata, onnx::kFormatKey)) {
    check_format_version("file", whole_number<int>(*version, "version"), kOnnxFormatVersion);
    return;
  }
  const std::string_view producer = model.text(onnx::model::kProducer);
  if (producer == "lowtide" || !model.find(onnx::model::kGraph)) {
    throw GraphError("the file is cut short, or is not a Lowtide graph");
  }
  throw GraphError(
      concat("this is an inference ONNX model", producer.empty() ? "" : " from " + shown(producer),
             ", not a training graph of Lowtide's. ORTModule's export() writes those."));
}

SavedGraph read_model(const MessageReader& model) {
  check_is_ours(model);
  const MessageReader graph(model.text(onnx::model::kGraph));
  GraphParser parser;
  GraphReader reader(graph, parser);
  reader.read();
  SavedGraph saved{parser.finish()};
  std::unordered_set<ValueId> stored;
  graph.for_each(onnx::graph::kInitializers, [&](std::string_view bytes) {
    const MessageReader tensor(bytes);
    const std::string_view name = tensor.text(onnx::tensor::kName);
    reading("weight", name, [&] {
      const ValueId value = reader.find(name);
      if (!saved.graph.is_input(value)) throw GraphError("it is not an input");
      if (!stored.insert(value).second) throw GraphError("it is stored twice");
      // The inputs were read first, so their values are numbered as they are.
      saved.weights.emplace_back(read_initializer(tensor, saved.graph.values[value])).input = value;
    });
  });
  if (const auto text = model.entry(onnx::model::kMetadata, onnx::kDecisionsKey)) {
    reading("metadata", onnx::kDecisionsKey, [&] { saved.decisions = parse_decisions(*text); });
  }
  return saved;
}

}  // namespace

SavedGraph parse_onnx(std::string_view bytes) {
  try {
    return read_model(MessageReader(bytes));
  } catch (const protozero::exception&) {
    throw GraphError("the file is cut short or damaged, or is not ONNX");
  }
}

}  // namespace lowtide
