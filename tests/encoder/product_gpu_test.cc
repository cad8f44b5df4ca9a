// Products so tall that Hopper's blocks work in pairs, against the same rows taken a few at a time.
#include <algorithm>
#include <vector>

#include "kernels/encoder/ops.h"
#include "tests/encoder/hopper_ops_test.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using kernels::Buffer;

constexpr int64_t kRows = 255 * 128 - 50;  // The last pair has part of one tile, and no other.
constexpr int64_t kPieceRows = 1024;
constexpr int kInputs = 1024;

struct Shape {
  int outputs;
  bool gated;
};

class TallProduct : public HopperOpsTest, public testing::WithParamInterface<Shape> {
 protected:
  std::vector<uint16_t> Multiply(const Buffer& in, const Buffer& weight, int64_t piece_rows) {
    const auto [outputs, gated] = GetParam();
    const int64_t width = gated ? outputs / 2 : outputs;
    const Buffer room = device_->Allocate(piece_rows * outputs * SizeOf(kType)).value();
    const Buffer out = device_->Allocate(kRows * width * SizeOf(kType)).value();
    EXPECT_OK(device_->Fill(out.data(), 0xFF, out.size()));
    for (int64_t row = 0; row < kRows; row += piece_rows) {
      EXPECT_OK(ops_->Linear(
          {.rows = std::min(piece_rows, kRows - row),
           .inputs = kInputs,
           .outputs = outputs,
           .in = in.data<uint16_t>() + row * kInputs,
           .weight = weight.data(),
           .out = out.data<uint16_t>() + row * width,
           .activation = gated ? std::optional(kernels::Activation::kSilu) : std::nullopt,
           .before_gate = gated ? room.data() : nullptr}));
    }
    std::vector<uint16_t> bits(kRows * width);
    EXPECT_OK(device_->Download(bits.data(), out.data(), out.size()));
    return bits;
  }
};

TEST_P(TallProduct, GivesTheBitsOfItsPieces) {
  const Buffer in = Random(kRows, kInputs);
  const Buffer weight = Random(GetParam().outputs, kInputs);
  const std::vector<uint16_t> whole = Multiply(in, weight, kRows);
  EXPECT_EQ(std::ranges::count(whole, 0xFFFF), 0);
  EXPECT_TRUE(whole == Multiply(in, weight, kPieceRows));
}

// Both widths of tile, a last tile with under half of its columns, and a gate.
INSTANTIATE_TEST_SUITE_P(Shapes, TallProduct,
                         testing::Values(Shape{768, false}, Shape{576, false}, Shape{4200, false},
                                         Shape{1520, true}),
                         [](const auto& info) { return std::to_string(info.index); });

}  // namespace
}  // namespace ringattn::test
