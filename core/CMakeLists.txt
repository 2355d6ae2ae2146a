lowtide_library(lowtide_core SOURCES
  arithmetic.cc dataflow.cc expr.cc graph.cc graph_parser.cc graph_printer.cc line_reader.cc
  op_traits.cc program.cc schedule.cc simplify.cc simulate.cc verifier.cc)
