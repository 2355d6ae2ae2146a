#pragma once

#include "core/ir/graph.h"
#include "recompute/cost/roofline.h"

namespace lowtide {

// Of all the chunks of a `lowtide.chunked` node, as if it skipped no row.
Work chunked_work(const Node& node, const Bindings& sizes);

}  // namespace lowtide
