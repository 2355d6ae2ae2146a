#include "core/fusion/cuda_kernel.h"

#include <algorithm>
#include <utility>

#include "core/fusion/cuda_text.h"

namespace lowtide::fusion {
namespace {

using Kind = Instruction::Kind;

constexpr int kRowsInFlight = 4;

// A thread past the last row or column works on another again, and stores nothing. So all threads
// of a block reach each barrier.
//
// The simulator times a kernel by the addresses on those lines that have "[V]" or "LANES", so each
// access by column must be written once, on such a line.
class KernelWriter {
 public:
  KernelWriter(const CudaAccesses& accesses, const Loop& loop, const CudaGeometry& geometry)
      : accesses_(accesses),
        loop_(loop),
        code_(loop.instructions),
        geometry_(geometry),
        sweeps_(plan_sweeps(loop, geometry.resident)),
        sums_(loop.stores_of(Store::Kind::kColumnSum)),
        text_(accesses.program()),
        is_loaded_(code_.size()) {}

  CudaLaunch write(const std::optional<Loop>& follower) && {
    const std::string rows = text_.integer(loop_.rows());
    line("const I rows = ", rows, ", columns = ", text_.integer(loop_.columns()), ';');
    for (const int i : sweeps_.uniform) compute(i);
    if (geometry_.resident) {
      line("const I own = ((I)blockIdx.x * TX + threadIdx.x) * V;");
      enter_pack("0");
      for (const int i : sweeps_.hoisted) compute(i);
      for (const int s : sums_) line("T s", s, "[V] = {};");
    }
    if (geometry_.transposed.empty()) {
      write_rows();
    } else {
      write_tiles();
    }
    write_sums();
    if (follower) write_follower(*follower);

    launch_.grid = geometry_.grid;
    launch_.block = geometry_.block;
    launch_.shared_bytes = geometry_.shared_bytes;
    std::move(text_).finish(
        concat("const int V = ", geometry_.lanes, ", U = ", geometry_.group,
               ", TX = ", geometry_.block[0], ", TY = ", geometry_.block[1], ';'),
        launch_);
    return std::move(launch_);
  }

 private:
  template <typename... Parts>
  void line(const Parts&... parts) {
    text_.line(parts...);
  }

  std::string address(const Access& access) { return text_.address(loop_, access); }

  [[nodiscard]] std::string value(int i) const {
    return concat('v', i, code_[i].by_column ? "[j]" : "");
  }

  [[nodiscard]] int units(const Access& access) const {
    return accesses_.units(access, geometry_.lanes);
  }

  [[nodiscard]] bool is_aligned(const Access& access) const {
    return geometry_.aligned_store < 0 && accesses_.is_aligned(access, geometry_.lanes);
  }

  [[nodiscard]] Size bytes_of(const Access& access) const {
    Size bytes = width(accesses_.type(access));
    for (std::size_t a = 0; a < access.strides.size(); ++a) {
      if (access.strides[a] != 0) bytes *= loop_.extents[a];
    }
    return bytes;
  }

  void count(const Access& access, bool is_narrow, bool is_repeated = false) {
    const Size bytes = bytes_of(access);
    launch_.moved += bytes;
    if (!is_repeated) launch_.needed += bytes;
    if (is_narrow && access.strides.back() != 0 && is_floating(accesses_.type(access))) {
      launch_.moved_narrowly += bytes;
    }
  }

  void count_load(int i, bool is_narrow) {
    count(code_[i].access, is_narrow, is_loaded_[i]);
    is_loaded_[i] = true;
  }

  // For the pack at the column `own`. A thread with no such pack takes that at `otherwise`.
  void enter_pack(const char* otherwise) {
    line("const bool has_column = own < columns;");
    line("const I column = has_column ? own : ", otherwise, ';');
    line("const int lo = ", geometry_.aligned_store >= 0 ? "column < 0 ? -column : 0" : "0",
         ", hi = ", geometry_.has_edges ? "columns - column < V ? columns - column : V" : "V", ';');
    text_.split(loop_, "column", loop_.row_axes, std::ssize(loop_.extents));
  }

  std::string fetched(const Access& access) {
    const std::string from = address(access);
    return concat("fetch<", is_aligned(access) ? "true, " : "false, ",
                  geometry_.has_edges ? "true" : "false", ">(", from, ", i",
                  loop_.extents.size() - 1, ", ", text_.integer(loop_.extents.back()), ')');
  }

  void compute(int i) {
    const Instruction& instruction = code_[i];
    const Access& access = instruction.access;
    const bool is_load = instruction.kind == Kind::kLoad;
    if (instruction.kind == Kind::kRowPick) return write_pick(i);
    if (!instruction.by_column) {
      if (is_load) count_load(i, false);
      return line("const T v", i, " = ", text_.expression(loop_, i, ""), ';');
    }
    if (std::ranges::count(geometry_.transposed, i) > 0) {
      return line("T v", i, "[V]; LANES v", i, "[j] = c", i, "[j][u];");
    }
    if (is_load) count_load(i, units(access) == 0);
    if (is_load && is_aligned(access) && !geometry_.has_edges) {
      return line("T v", i, "[V]; load_pack(", address(access), ", v", i, ");");
    }
    if (is_load && units(access) > 0) {
      return line("T v", i, "[V]; unpack(", fetched(access), ", v", i, ");");
    }
    const char* lane = is_load && geometry_.has_edges ? "nearest(j, lo, hi)" : "j";
    line("T v", i, "[V]; LANES v", i, "[j] = ", text_.expression(loop_, i, lane), ';');
  }

  void store(const std::string& lane_value, const Access& access) {
    const bool is_aligned_here =
        is_aligned(access) || (geometry_.aligned_store >= 0 &&
                               aligns_with(loop_.stores[geometry_.aligned_store].access, access));
    count(access, !is_aligned_here || units(access) == 0);
    const std::string to = address(access);
    if (!is_aligned_here) {
      return line("LANES if (lo <= j && j < hi) narrow(", lane_value, ", ", to, "[j * ",
                  text_.integer(access.strides.back()), "]);");
    }
    line("{ T x[V]; LANES x[j] = ", lane_value,
         geometry_.has_edges ? concat("; store_inside(x, ", to, ", lo, hi); }")
                             : concat("; store_pack(x, ", to, "); }"));
  }

  [[nodiscard]] bool aligns_with(const Access& leader, const Access& access) const {
    return access.offset == leader.offset && access.strides == leader.strides &&
           width(accesses_.type(access)) >= width(accesses_.type(leader));
  }

  void write_rows() {
    const int together = only_sums_columns() ? kRowsInFlight : 1;
    line("for (I top = (I)blockIdx.y * TY; top < rows; top += (I)gridDim.y * TY * ", together, ')');
    line("EACH(step, ", together, ") {");
    line("const I first = top + step * (I)gridDim.y * TY;");
    line("const bool has_row = first + (I)threadIdx.y < rows;");
    text_.split(loop_, "has_row ? first + (I)threadIdx.y : rows - 1", 0, loop_.row_axes);
    write_row();
    line("}");
  }

  // A tile lies within one run of the last axis of rows. The loop has no barrier.
  void write_tiles() {
    line("const I tiles = ", text_.integer(geometry_.tiles), ';');
    line("const I run = ", text_.integer(loop_.extents[loop_.row_axes - 1]), ';');
    line("const I in_run = (run + V - 1) / V;");
    line(
        "for (I tile = (I)blockIdx.y * TY + threadIdx.y; tile < tiles; tile += (I)gridDim.y * TY) "
        "{");
    line("const I top = tile % in_run * V, first = tile / in_run * run + top;");
    text_.split(loop_, "first", 0, loop_.row_axes);
    for (const int i : geometry_.transposed) {
      const Access& access = code_[i].access;
      const std::string from = address(access);
      count_load(i, false);
      line("Raw<", cuda_type(accesses_.type(access)), "> r", i, "[V]; LANES r", i,
           "[j] = fetch<false, true>(", from, " + j * ", text_.integer(access.strides.back()),
           ", top, run);");
      line("T c", i, "[V][V]; LANES unpack(r", i, "[j], c", i, "[j]);");
    }
    line("EACH(u, V) {");
    line("const bool has_row = top + u < run;");
    text_.split(loop_, "has_row ? first + u : first", 0, loop_.row_axes);
    write_row();
    line("}}");
  }

  void write_row() {
    if (geometry_.aligned_store >= 0) {
      Access start = loop_.stores[geometry_.aligned_store].access;
      start.strides.back() = 0;
      line("const I skew = (I)((long long)", address(start), " % ", kUnitBytes, " / ",
           width(accesses_.type(start)), ");");
    } else if (!geometry_.resident) {
      line("const I skew = 0;");
    }
    for (const Sweeps::Sweep& sweep : sweeps_.sweeps) write_sweep(sweep);
    for (const int i : sweeps_.finally) compute(i);
    for (const int s : loop_.stores_of(Store::Kind::kRow)) {
      const Store& row = loop_.stores[s];
      count(row.access, false);
      line("if (has_row && threadIdx.x == 0", geometry_.stores_parts ? "" : " && blockIdx.x == 0",
           ") narrow(", value(row.value), ", ", address(row.access),
           geometry_.stores_parts ? "[blockIdx.x]);" : "[0]);");
    }
  }

  void write_pick(int i) {
    const int term = code_[i].arguments[0];
    const std::string named = value(code_[i].arguments[1]);
    line("T v", i, " = 0;");
    line("if (", named, " >= 0 && ", named, " < (T)columns) {");
    line("const I i", loop_.row_axes, " = (I)", named, ';');
    const std::vector<bool> needed = needed_for(loop_, {term});
    for (int k = 0; k <= term; ++k) {
      if (needed[k]) line("const T v", k, " = ", text_.expression(loop_, k, ""), ';');
    }
    line('v', i, " = v", term, "; }");
    // An output may lie over what was read.
    if (!loop_.stores_of(Store::Kind::kElement).empty()) line("__syncthreads();");
  }

  void write_sweep(const Sweeps::Sweep& sweep) {
    for (const int i : sweep.per_row) compute(i);
    std::vector<int> reductions;
    std::ranges::copy_if(sweep.per_column, std::back_inserter(reductions),
                         [&](int i) { return code_[i].reduces(); });
    const bool stores = &sweep == &sweeps_.sweeps.back() &&
                        loop_.stores_of(Store::Kind::kRow).size() < loop_.stores.size();
    if (reductions.empty() && !stores) return;
    for (const int i : reductions) line("T v", i, code_[i].fn == Fn::kAdd ? " = 0;" : " = LOWEST;");

    std::vector<int> grouped;
    if (!geometry_.resident) grouped = begin_stream(sweep);
    for (const int i : sweep.per_column) {
      if (code_[i].reduces()) {
        write_terms(i, reductions);
      } else if (std::ranges::count(grouped, i) > 0) {
        line("T v", i, "[V]; unpack(r", i, "[u], v", i, ");");
      } else {
        compute(i);
      }
    }
    if (stores) write_stores();
    if (!geometry_.resident) line("}}");
    write_totals(reductions);
  }

  void enter_group() {
    line("GROUP {");
    line("const I own = start + u * (I)gridDim.x * TX * V;");
    enter_pack("start");
    line("const int slot = (int)((column + skew) / V);");
  }

  // Opens the loops over a row's groups and a group's packs, and returns the loads that are done.
  // They all come first, since the compiler cannot move one above a store that may overlap it.
  std::vector<int> begin_stream(const Sweeps::Sweep& sweep) {
    std::vector<int> grouped;
    line("_Pragma(\"unroll 1\") for (I start = ((I)blockIdx.x * TX + (I)threadIdx.x) * V - skew; ",
         "start < columns; start += (I)gridDim.x * TX * V * U) {");
    for (const int i : sweep.per_column) {
      if (code_[i].kind != Kind::kLoad || units(code_[i].access) == 0) continue;
      grouped.push_back(i);
      line("Raw<", cuda_type(accesses_.type(code_[i].access)), "> r", i, "[U];");
    }
    std::vector<int> to_keep;
    enter_group();
    for (const int i : grouped) {
      const bool is_kept = std::ranges::count(geometry_.kept, i) > 0;
      if (is_kept && is_loaded_[i]) {
        write_recall(i);
        continue;
      }
      if (is_kept) to_keep.push_back(i);
      count_load(i, false);
      line('r', i, "[u] = ", fetched(code_[i].access), ";  // [V]");
    }
    line("}");
    enter_group();
    for (const int i : to_keep) {
      const std::string place = kept_place(i);
      line("if (has_column && ", is_kept_slot(), ") keep(r", i, "[u], ", place, ");");
    }
    return grouped;
  }

  void write_recall(int i) {
    const Access& access = code_[i].access;
    const std::string place = kept_place(i);
    line("if (", is_kept_slot(), ") r", i, "[u] = recall<", cuda_type(accesses_.type(access)), ">(",
         place, ");");
    if (geometry_.keeps_all) return;
    line("else r", i, "[u] = ", fetched(access), ";  // [V]");
    launch_.moved += bytes_of(access) / geometry_.packs * (geometry_.packs - geometry_.kept_packs);
  }

  std::string is_kept_slot() {
    return geometry_.keeps_all ? "true" : "slot < " + text_.integer(geometry_.kept_packs);
  }

  // These two give the prelude's last three arguments for a place in the block's memory.
  std::string sum_place(std::size_t k) {
    const std::string start = text_.integer(sum_units(k));
    return concat(start, ", ", text_.integer(geometry_.packs), ", slot");
  }

  std::string kept_place(int i) {
    Size before = sum_units(sums_.size());
    for (auto other = geometry_.kept.begin(); *other != i; ++other) {
      before += units(code_[*other].access) * geometry_.kept_packs;
    }
    const std::string start = text_.integer(before);
    return concat(start, ", ", text_.integer(geometry_.kept_packs), ", slot");
  }

  [[nodiscard]] Size sum_units(std::size_t sums) const {
    const int each = geometry_.lanes * width(accesses_.program().arithmetic) / kUnitBytes;
    return geometry_.packs * (static_cast<std::int64_t>(sums) * each);
  }

  // The sum of exponentials that goes with the maximum `i`, or -1.
  [[nodiscard]] int partner_of(int i, const std::vector<int>& reductions) const {
    const auto found = std::ranges::find_if(reductions, [&](int k) {
      return code_[k].kind == Kind::kRowExpSum && code_[k].arguments[1] == i;
    });
    return found == reductions.end() ? -1 : *found;
  }

  // Takes a pack into the thread's share of a reduction.
  void write_terms(int i, const std::vector<int>& reductions) {
    if (code_[i].kind == Kind::kRowExpSum) return;
    const bool adds = code_[i].fn == Fn::kAdd;
    line("if (has_column) { T x[V]; LANES x[j] = ", value(code_[i].arguments[0]), ';');
    if (geometry_.has_edges) line("fill_outside(x, lo, hi, ", adds ? "0" : "LOWEST", ");");
    if (const int partner = partner_of(i, reductions); partner >= 0) {
      return line("add_exponentials(x, v", i, ", v", partner, "); }");
    }
    line("LANES v", i, " = ", adds ? "sum" : "higher", "(v", i, ", x[j]); }");
  }

  // A maximum comes before its partner.
  void write_totals(const std::vector<int>& reductions) {
    for (const int i : reductions) {
      if (const int partner = partner_of(i, reductions); partner >= 0) {
        line("{ const T top = across_row<higher>(v", i, "); v", partner, " *= exp(v", i,
             " - top); v", i, " = top; }");
      } else {
        line('v', i, " = across_row<", code_[i].fn == Fn::kAdd ? "sum" : "higher", ">(v", i, ");");
      }
    }
  }

  // A row then needs no store, barrier or branch, so several rows' loads can be in flight.
  [[nodiscard]] bool only_sums_columns() const {
    return geometry_.resident && !loop_.reduces_rows() && sums_.size() == loop_.stores.size();
  }

  void write_column_terms() {
    const auto term = [&](int s) {
      return concat("has_row ? ", value(loop_.stores[s].value), " : 0;");
    };
    if (!geometry_.merges_moments) {
      for (const int s : sums_) line("LANES s", s, "[j] += ", term(s));
      return;
    }
    line("T x[V], y[V], n; LANES { x[j] = ", value(loop_.stores[0].value), "; y[j] = ", term(1),
         " n = ", term(2), " }");
    line("merge_moments(s0, s1, s2[0], x, y, n);");
  }

  void write_stores() {
    if (only_sums_columns()) return write_column_terms();
    line("if (has_row && has_column) {");
    for (const int s : loop_.stores_of(Store::Kind::kElement)) {
      store(value(loop_.stores[s].value), loop_.stores[s].access);
    }
    for (std::size_t k = 0; k < sums_.size(); ++k) {
      const std::string term = value(loop_.stores[sums_[k]].value);
      if (geometry_.resident) {
        line("LANES s", sums_[k], "[j] += ", term, ';');
      } else {
        line("{ T x[V]; LANES x[j] = ", term, "; add_in_block(x, first == (I)blockIdx.y, ",
             sum_place(k), "); }");
      }
    }
    line("}");
  }

  void write_sums() {
    const bool ends_moments = geometry_.merges_moments && geometry_.partial_buffer < 0;
    if (geometry_.merges_moments) line("down_moments(s0, s1, s2);");
    if (ends_moments) line("LANES s0[j] *= s2[j];");
    for (std::size_t k = 0; k < sums_.size() - (ends_moments ? 1 : 0); ++k) {
      const std::string name = concat('s', sums_[k]);
      if (geometry_.resident) {
        if (!geometry_.merges_moments) line("down_columns(", name, ");");
        line("if (has_column && threadIdx.y == 0) {");
      } else {
        line("for (I own = threadIdx.x * V; own < columns; own += TX * V) {");
        line("const int slot = (int)(own / V);");
        line("T ", name, "[V]; unpack(recall<T>(", sum_place(k), "), ", name, ");");
      }
      if (geometry_.partial_buffer >= 0) {
        store_partial(name, k);
      } else {
        store(name + "[j]", loop_.stores[sums_[k]].access);
      }
      line("}");
    }
  }

  void store_partial(const std::string& name, std::size_t k) {
    const int bytes = width(accesses_.program().arithmetic);
    const Size pitch = geometry_.packs * geometry_.lanes;
    const std::string base =
        text_.word({geometry_.partial_buffer, geometry_.partial_offset * bytes});
    line("store_pack(", name, ", (T*)", base, " + ((long long)", k, " * gridDim.y + blockIdx.y) * ",
         text_.integer(pitch), " + own);");
    launch_.moved += geometry_.grid[1] * pitch * bytes;
  }

  void write_follower(const Loop& follower) {
    line("if (has_column && threadIdx.y == 0) {");
    line("const I i0 = own;");
    for (int i = 0; std::cmp_less(i, follower.instructions.size()); ++i) {
      line("const T v", i, " = ", text_.expression(follower, i, ""), ';');
    }
    for (const Store& each : follower.stores) {
      line("narrow(v", each.value, ", *", text_.address(follower, each.access), ");");
    }
    line("}");
  }

  const CudaAccesses& accesses_;
  const Loop& loop_;
  const std::vector<Instruction>& code_;
  const CudaGeometry& geometry_;
  Sweeps sweeps_;
  std::vector<int> sums_;
  CudaText text_;
  CudaLaunch launch_;
  std::vector<bool> is_loaded_;  // By instruction, in the text so far.
};

}  // namespace

CudaLaunch write_cuda_kernel(const CudaAccesses& accesses, const Loop& loop,
                             const CudaGeometry& geometry, const std::optional<Loop>& follower) {
  return KernelWriter(accesses, loop, geometry).write(follower);
}

}  // namespace lowtide::fusion
