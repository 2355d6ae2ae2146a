#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/ir/graph.h"

// The config of ONNX Runtime's layer_annotate.py.
namespace lowtide {

struct AnnotationRule {
  std::string substring, annotation;
};

// Reads lines of "annotation: substring, substring, ...", and skips those with no colon.
// Throws FileError, also if there is no rule.
std::vector<AnnotationRule> read_annotation_config(const std::filesystem::path& path);

struct AnnotationCounts {
  int nodes = 0;
  std::map<std::string, int> annotated;  // By annotation.
  std::vector<std::string> unmatched;    // The substrings that are in no node's name.
};

// Gives each node the annotation of the last rule whose substring is in its ONNX name. The nodes of
// a body run as their node does, and are left as they are.
AnnotationCounts annotate(Graph& graph, std::span<const AnnotationRule> rules);

}  // namespace lowtide
