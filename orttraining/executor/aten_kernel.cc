#include "orttraining/executor/aten_kernel.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

using c10::IValue;
using c10::TypeKind;

c10::OperatorHandle find_operator(std::string_view op) {
  const std::string_view base = without_overload(op);
  const std::size_t dot = base.find('.');
  const std::string_view overload = op.substr(std::min(base.size() + 1, op.size()));
  const auto found = c10::Dispatcher::singleton().findSchema(
      {concat(base.substr(0, dot), "::", base.substr(dot + 1)),
       overload == "default" ? "" : std::string(overload)});
  if (!found) throw GraphError(concat("PyTorch has no op ", op));
  return *found;
}

IValue from_name(const std::string& name, const c10::Type& type) {
  switch (type.kind()) {
    case TypeKind::StringType:
      return name;
    case TypeKind::DeviceObjType:
      return c10::Device(name);
    case TypeKind::ScalarTypeType:
      if (const auto& dtypes = c10::getStringToDtypeMap(); dtypes.contains(name)) {
        return dtypes.at(name);
      }
      break;
    case TypeKind::LayoutType:
      if (name == "strided") return c10::kStrided;
      break;
    case TypeKind::MemoryFormatType:
      if (name == "contiguous_format") return c10::MemoryFormat::Contiguous;
      if (name == "preserve_format") return c10::MemoryFormat::Preserve;
      if (name == "channels_last") return c10::MemoryFormat::ChannelsLast;
      if (name == "channels_last_3d") return c10::MemoryFormat::ChannelsLast3d;
      break;
    default:
      break;
  }
  throw GraphError(concat("\"", name, "\" is not a supported ", type.str()));
}

IValue from_scalar(const c10::Scalar& scalar, const c10::Type& type) {
  switch (type.kind()) {
    case TypeKind::IntType:
    case TypeKind::SymIntType:
      return scalar.toLong();
    case TypeKind::FloatType:
    case TypeKind::SymFloatType:
      return scalar.toDouble();
    case TypeKind::BoolType:
    case TypeKind::SymBoolType:
      return scalar.toBool();
    case TypeKind::NumberType:
      return scalar;
    case TypeKind::TensorType:
      return at::native::wrapped_scalar_tensor(scalar);
    default:
      throw GraphError(concat("a number is not a ", type.str()));
  }
}

// Turns arguments into what a schema asks for, taking their values from `operands` in order.
struct Converter {
  std::span<const IValue> operands;
  const Bindings& symbols;

  IValue operator()(const Argument& argument, const c10::Type& declared) {
    if (std::holds_alternative<ValueRef>(argument.data)) {
      IValue value = operands.front();
      operands = operands.subspan(1);
      return value;
    }
    if (std::holds_alternative<std::monostate>(argument.data)) {
      return declared.kind() == TypeKind::TensorType ? IValue(at::Tensor()) : IValue();
    }
    const c10::Type& type =
        declared.kind() == TypeKind::OptionalType ? *declared.containedType(0) : declared;
    if (const auto* truth = std::get_if<bool>(&argument.data)) return from_scalar(*truth, type);
    if (const auto* name = std::get_if<std::string>(&argument.data)) return from_name(*name, type);
    if (const auto* expr = std::get_if<Expr>(&argument.data)) {
      return std::visit([&](auto n) { return from_scalar(n, type); }, expr->evaluate(symbols));
    }
    return from_list(std::get<Argument::List>(argument.data), type);
  }

  IValue from_list(const Argument::List& items, const c10::Type& type) {
    if (type.kind() != TypeKind::ListType) {  // A complex number, as its two parts.
      if (items.size() != 2) throw GraphError(concat("a list is not a ", type.str()));
      const auto part = [&](int i) { return (*this)(items[i], *c10::FloatType::get()).toDouble(); };
      return from_scalar(c10::complex<double>(part(0), part(1)), type);
    }
    const c10::TypePtr element = type.containedType(0);
    c10::impl::GenericList list(
        element->kind() == TypeKind::SymIntType ? c10::TypePtr(c10::IntType::get()) : element);
    list.reserve(items.size());
    for (const Argument& item : items) list.push_back((*this)(item, *element));
    return list;
  }
};

bool is_constant(const Argument& argument) {
  std::set<std::string> symbols;
  bool has_values = false;
  const std::span<const Argument> alone(&argument, 1);
  for_each_leaf(alone, [&](const Argument& leaf) {
    has_values = has_values || std::holds_alternative<ValueRef>(leaf.data);
    if (const auto* expr = std::get_if<Expr>(&leaf.data)) expr->collect_symbols(symbols);
  });
  return !has_values && symbols.empty();
}

void flatten_lists(std::vector<IValue>& stack) {
  if (std::ranges::none_of(stack, &IValue::isList)) return;
  std::vector<IValue> flat;
  for (IValue& result : stack) {
    if (result.isList()) {
      flat.insert(flat.end(), result.toListRef().begin(), result.toListRef().end());
    } else {
      flat.push_back(std::move(result));
    }
  }
  stack = std::move(flat);
}

}  // namespace

class AtenKernel::Overload {
 public:
  Overload(std::string_view op, const std::vector<Argument>& arguments)
      : handle_(find_operator(op)), arguments_(arguments) {
    const std::vector<c10::Argument>& declared = handle_.schema().arguments();
    if (arguments.size() > declared.size()) throw GraphError("it has too many arguments");
    const Bindings none;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const c10::Type& type = *declared[i].real_type();
      types_.push_back(&type);
      constants_.push_back(is_constant(arguments[i])
                               ? std::optional(Converter{{}, none}(arguments[i], type))
                               : std::nullopt);
    }
    // An out overload may have further options, such as `alpha`, before its last argument.
    for (std::size_t i = arguments.size(); i < declared.size() && !declared[i].is_out(); ++i) {
      const std::optional<IValue>& fallback = declared[i].default_value();
      if (!fallback) throw GraphError(concat("it lacks ", declared[i].name()));
      constants_.push_back(fallback);
    }
  }

  void run(Converter convert, const at::Tensor& out, std::vector<IValue>& stack) const {
    stack.clear();
    for (std::size_t i = 0; i < constants_.size(); ++i) {
      const std::optional<IValue>& constant = constants_[i];
      stack.push_back(constant ? *constant : convert(arguments_[i], *types_[i]));
    }
    if (out.defined()) stack.emplace_back(out);
    handle_.callBoxed(stack);
    flatten_lists(stack);
  }

 private:
  c10::OperatorHandle handle_;
  std::vector<Argument> arguments_;
  std::vector<const c10::Type*> types_;  // Owned by the schema.
  std::vector<std::optional<IValue>> constants_;
};

AtenKernel::AtenKernel(const Node& node)
    : plain_(std::make_unique<Overload>(node.op, node.arguments)) {
  if (const std::string op = overwriting_overload(node.op); node.pointwise && !op.empty()) {
    with_out_ = std::make_unique<Overload>(op, node.arguments);
  }
}

AtenKernel::~AtenKernel() = default;

void AtenKernel::run(std::span<const IValue> operands, const Bindings& symbols,
                     const at::Tensor& out, std::vector<IValue>& stack) const {
  if (out.defined() && with_out_) {
    with_out_->run({operands, symbols}, out, stack);
  } else {
    plain_->run({operands, symbols}, {}, stack);
  }
}

}  // namespace lowtide
