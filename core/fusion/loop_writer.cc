#include "core/fusion/loop_writer.h"

#include <algorithm>

namespace lowtide::fusion {
namespace {

using Kind = Instruction::Kind;

// These bound the time to compile a kernel, and its parameters, for which CUDA has 4 KiB.
constexpr std::size_t kMaxInstructions = 400;
constexpr std::size_t kMaxAccesses = 40;

bool rounds_to(const Instruction& instruction, Type type) {
  return instruction.kind == Kind::kMap &&
         ((instruction.fn == Fn::kToHalf && type == Type::kHalf) ||
          (instruction.fn == Fn::kToBFloat16 && type == Type::kBFloat16) ||
          (instruction.fn == Fn::kToFloat && type == Type::kFloat));
}

std::vector<Access*> accesses_of(Loop& loop) {
  std::vector<Access*> found;
  for (Instruction& instruction : loop.instructions) {
    if (instruction.kind == Kind::kLoad || instruction.kind == Kind::kIndex) {
      found.push_back(&instruction.access);
    }
  }
  for (Store& store : loop.stores) found.push_back(&store.access);
  return found;
}

// Joins neighbouring axes that every access walks as one, and tells rows from columns.
void join_axes(Loop& loop, Size columns) {
  const std::vector<Access*> accesses = accesses_of(loop);
  if (accesses.size() > kMaxAccesses) throw Unfusable("a loop reads too many tensors");
  Sizes& extents = loop.extents;
  if (extents.empty() || columns == 1) {
    extents.push_back(1);
    for (Access* access : accesses) access->strides.push_back(0);
  }
  int column_axes = 1;
  Size inner = extents.back();
  for (auto a = std::ssize(extents) - 1; a > 0; --a) {
    const bool continues = inner != columns && std::ranges::all_of(accesses, [&](Access* access) {
                             return access->strides[a - 1] == access->strides[a] * extents[a];
                           });
    column_axes += static_cast<int>(!continues && inner < columns);
    inner *= extents[a - 1];
    if (!continues) continue;
    extents[a] *= extents[a - 1];
    extents.erase(extents.begin() + a - 1);
    for (Access* access : accesses) access->strides.erase(access->strides.begin() + a - 1);
  }
  loop.row_axes = static_cast<int>(extents.size()) - column_axes;
}

}  // namespace

LoopWriter::LoopWriter(const Formula& formula, const std::unordered_map<TermId, Stored>& stored,
                       int number, Sizes extents)
    : formula_(formula), stored_(stored), number_(number), loop_{.extents = std::move(extents)} {}

void LoopWriter::add(const Task& task) {
  Store store{.value = value_at(task.source, task.index),
              .access = access(task.buffer, task.target)};
  if (task.kind == Task::Kind::kColumnSum) {
    store.kind = Store::Kind::kColumnSum;
  } else if (task.kind == Task::Kind::kRowReduce) {
    store.kind = Store::Kind::kRow;
    store.value = contents_[{task.buffer, task.target}] = append(
        {.kind = Kind::kRowReduce, .fn = formula_.terms[task.term].fn, .arguments = {store.value}});
  } else {
    if (task.kind == Task::Kind::kRow) store.kind = Store::Kind::kRow;
    const Instruction& last = loop_.instructions[store.value];
    const Type type = formula_.outputs[task.buffer - formula_.inputs.size()].type;
    if (rounds_to(last, type)) store.value = last.arguments.front();  // Storing rounds.
  }
  loop_.stores.push_back(std::move(store));
}

Loop LoopWriter::finish(Size columns, const std::vector<bool>& is_wanted) && {
  std::erase_if(loop_.stores, [&](const Store& store) { return !is_wanted[store.access.buffer]; });
  remove_unused(loop_);
  join_axes(loop_, columns);
  trace_variation(loop_);
  return std::move(loop_);
}

int LoopWriter::value_at(TermId id, const Index& index) {
  const auto known = values_.find({id, index});
  if (known != values_.end()) return known->second;
  const int value = compute(id, index);
  values_.emplace(std::pair(id, index), value);
  return value;
}

int LoopWriter::compute(TermId id, const Index& index) {
  const Term& term = formula_.terms[id];
  const auto stored = stored_.find(id);
  if (stored != stored_.end() && stored->second.last_loop < number_) {
    return load(stored->second.buffer, flatten(index, stored->second.strides));
  }
  switch (term.kind) {
    case Term::Kind::kInput:
      return load(static_cast<int>(term.number),
                  flatten(index, formula_.inputs[term.number].strides));
    case Term::Kind::kConstant:
      return append({.kind = Kind::kConstant, .value = term.value});
    case Term::Kind::kIndex:
      return append({.kind = Kind::kIndex, .access = access(0, index.front())});
    case Term::Kind::kMap: {
      std::vector<int> arguments;
      arguments.reserve(term.arguments.size());
      for (const TermId argument : term.arguments) {
        arguments.push_back(
            value_at(argument, through_broadcast(index, formula_.terms[argument].shape)));
      }
      return apply(term.fn, std::move(arguments));
    }
    case Term::Kind::kView: {
      const TermId base = term.arguments.front();
      return value_at(base, through_view(index, term, formula_.terms[base].shape, loop_.extents));
    }
    case Term::Kind::kJoin: {
      Index inside = index;
      const TermId part = through_join(inside, term, formula_, loop_.extents);
      return value_at(part, inside);
    }
    case Term::Kind::kReduce:
      break;
  }
  const auto here = contents_.find({stored_.at(id).buffer, flatten(index, stored_.at(id).strides)});
  if (here == contents_.end()) throw NotReady{};
  return here->second;
}

int LoopWriter::load(int buffer, const Affine& position) {
  const auto [at, is_new] = contents_.try_emplace({buffer, position});
  if (is_new) at->second = append({.kind = Kind::kLoad, .access = access(buffer, position)});
  return at->second;
}

int LoopWriter::apply(Fn fn, std::vector<int> arguments) {
  const Instruction& first = loop_.instructions[arguments.front()];
  Instruction instruction{.kind = Kind::kMap, .fn = fn, .arguments = arguments};
  const bool is_rounded = first.kind == Kind::kLoad &&
                          std::cmp_less(first.access.buffer, formula_.inputs.size()) &&
                          rounds_to(instruction, formula_.inputs[first.access.buffer].type);
  const bool rounds_again =
      fn >= Fn::kToHalf && fn <= Fn::kToFloat && first.kind == Kind::kMap && first.fn == fn;
  if (is_rounded || rounds_again) return arguments.front();
  const auto [at, is_new] = results_.try_emplace({fn, std::move(arguments)});
  if (is_new) at->second = append(std::move(instruction));
  return at->second;
}

int LoopWriter::append(Instruction instruction) {
  if (loop_.instructions.size() == kMaxInstructions) throw Unfusable("a loop is too long");
  loop_.instructions.push_back(std::move(instruction));
  return static_cast<int>(loop_.instructions.size()) - 1;
}

Access LoopWriter::access(int buffer, const Affine& position) const {
  return {buffer,
          position.offset,
          {position.steps.begin(), position.steps.begin() + std::ssize(loop_.extents)}};
}

}  // namespace lowtide::fusion
