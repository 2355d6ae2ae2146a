#include "core/ir/expr.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>

#include "core/error.h"
#include "core/text/line_reader.h"

namespace lowtide {
namespace {

Expr parse(std::string_view text) {
  return LineReader(text).expression();
}

TEST(Expr, EqualPolynomialsCompareEqual) {
  EXPECT_EQ(parse("(a + 1)*(a - 1)"), parse("a*a - 1"));
  EXPECT_EQ(parse("b*a*4 + 4*a*b").text(), "8*a*b");
  EXPECT_EQ(parse("a - a").as_integer(), 0);
  EXPECT_FALSE(parse("a") == parse("b"));
}

TEST(Expr, FollowsPythonsArithmetic) {
  const auto value = [](std::string_view text) { return parse(text).evaluate({}); };
  EXPECT_EQ(value("floordiv(-7, 2)"), Number(-4));
  EXPECT_EQ(value("mod(-7, 2)"), Number(1));
  EXPECT_EQ(value("mod(7, -2)"), Number(-1));
  EXPECT_EQ(value("div(1, 4)"), Number(0.25));
  EXPECT_EQ(value("pow(3, 4)"), Number(81));
  EXPECT_EQ(value("pow(4, -1)"), Number(0.25));
  EXPECT_EQ(value("round(2.5)"), Number(2));
  EXPECT_EQ(value("max(1, 5, 3)"), Number(5));
  EXPECT_EQ(value("and(lt(1, 2), not(eq(1, 1)))"), Number(0));
}

TEST(Expr, RefusesWhatItCannotCompute) {
  EXPECT_THROW((void)parse("floordiv(1, a)").evaluate({{"a", 0}}), GraphError);
  EXPECT_THROW((void)parse("a*a").evaluate({{"a", std::int64_t{1} << 40}}), GraphError);
  EXPECT_THROW((void)parse("a").evaluate({}), GraphError);
  EXPECT_THROW((void)parse("div(1, 2)").evaluate_integer({}), GraphError);
  EXPECT_THROW(parse("system(1)"), GraphError);
  EXPECT_THROW(parse("99999999999999999999"), GraphError);
  EXPECT_THROW(parse(std::string(100, '(') + "1" + std::string(100, ')')), GraphError);
}

TEST(Expr, ExtremeConstantsKeepTheirBits) {
  for (const double real : {1e-6, -3.4028234663852886e38, 0.1, 2.0, -HUGE_VAL}) {
    EXPECT_EQ(parse(Expr::real(real).text()).evaluate({}), Number(real));
  }
  EXPECT_EQ(parse("-9223372036854775808").as_integer(), INT64_MIN);
  EXPECT_TRUE(std::isnan(as_double(parse("nan").evaluate({}))));
}

TEST(Expr, NormalFormKeepsTheValueAndRoundTrips) {
  std::mt19937 random(1);
  const Bindings bindings{{"a", 3}, {"b", -5}};
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<std::pair<Expr, std::int64_t>> pool{
        {Expr::symbol("a"), 3}, {Expr::symbol("b"), -5}, {2, 2}, {-1, -1}};
    for (int i = 0; i < 4; ++i) {
      const auto [x, m] = pool[random() % pool.size()];
      const auto [y, n] = pool[random() % pool.size()];
      const std::array<std::pair<Expr, std::int64_t>, 4> choices{
          {{x + y, m + n},
           {x - y, m - n},
           {x * y, m * n},
           {Expr::call("min", {x, y}), std::min(m, n)}}};
      pool.push_back(choices[random() % choices.size()]);
    }
    const auto& [expr, expected] = pool.back();
    EXPECT_EQ(expr.evaluate_integer(bindings), expected) << expr;
    EXPECT_EQ(parse(expr.text()), expr);
  }
}

}  // namespace
}  // namespace lowtide
