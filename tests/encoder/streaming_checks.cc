#include "tests/encoder/streaming_checks.h"

#include <functional>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "ringattn/pacer.h"
#include "tests/encoder/family_checks.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using encoder::PassOptions;
using encoder::Pooling;
using Values = std::vector<float>;

// Asks `pause` whether to go on.
class PausingPacer final : public internal::Pacer {
 public:
  explicit PausingPacer(std::function<absl::StatusOr<bool>()> pause) : pause_(std::move(pause)) {}

  double slice_flops() const override { return 1e18; }
  absl::StatusOr<bool> Admit(double /*flops*/, bool /*on_side_queue*/) override { return pause_(); }
  absl::Status AwaitPeers(absl::FunctionRef<absl::Status()> finish) override { return finish(); }

 private:
  const std::function<absl::StatusOr<bool>()> pause_;
};

// A pass over one sequence.
class Running {
 public:
  absl::Status Start(encoder::Model& model, const PassOptions& options,
                     internal::Pacer* pacer = nullptr) {
    options_ = &options;
    std::vector<int32_t> ids(options.lengths[0]);
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = (i * 977 + 5) % model.info().vocab_size;
    internal::Group group;
    group.pacer = pacer;
    ASSIGN_OR_RETURN(pass_, model.Start(group, options, ids));
    left_ = pass_->layers();
    return absl::OkStatus();
  }

  bool done() const { return left_ == 0; }

  absl::Status Step() {
    if (done()) return absl::OkStatus();
    --left_;
    return pass_->Advance();
  }

  absl::StatusOr<Values> Finish() {
    while (!done()) RETURN_IF_ERROR(Step());
    if (options_->pools()) return pass_->Pool();
    Values rows(options_->lengths[0] * pass_->row_width());
    RETURN_IF_ERROR(pass_->ReadHidden(0, rows));
    return rows;
  }

 private:
  const PassOptions* options_ = nullptr;
  std::unique_ptr<encoder::Pass> pass_;
  int left_ = 0;
};

absl::StatusOr<Values> RunPass(encoder::Model& model, const PassOptions& options,
                               internal::Pacer* pacer = nullptr) {
  Running running;
  RETURN_IF_ERROR(running.Start(model, options, pacer));
  return running.Finish();
}

// At most 128 tokens, which the experts take at once in any budget.
std::vector<PassOptions> PassesOfEachKind() {
  return {{.lengths = {128}, .pooling = Pooling::kNone},
          {.lengths = {3}, .pooling = Pooling::kLogprobs, .following_ids = {-1}},
          {.lengths = {20}, .pooling = Pooling::kMean, .layers = {7, 2}},
          {.lengths = {5}, .pooling = Pooling::kNone, .layers = {0}},
          {.lengths = {70}, .pooling = Pooling::kLogprobs, .following_ids = {-1}}};
}

void ExpectTurnsGive(encoder::Model& model, std::span<const PassOptions> passes,
                     std::span<const Values> want) {
  std::vector<Running> running(passes.size());
  for (size_t i = 0; i < passes.size(); ++i) ASSERT_OK(running[i].Start(model, passes[i]));
  for (int turn = 0; turn < model.info().layers + std::ssize(passes); ++turn) {
    for (int i = 0; i <= turn && i < std::ssize(passes); ++i) ASSERT_OK(running[i].Step());
  }
  for (size_t i = 0; i < passes.size(); ++i) {
    ASSERT_OK_AND_ASSIGN(const Values got, running[i].Finish());
    EXPECT_EQ(got, want[i]) << "pass " << i << " in turns";
  }
}

// In each pause of `outer`, `inner` runs two layers, which is enough to take both buffers.
void ExpectPausesGive(encoder::Model& model, const PassOptions& outer, const Values& want_outer,
                      const PassOptions& inner, const Values& want_inner) {
  Running other;
  ASSERT_OK(other.Start(model, inner));
  PausingPacer pacer([&]() -> absl::StatusOr<bool> {
    RETURN_IF_ERROR(other.Step());
    RETURN_IF_ERROR(other.Step());
    if (!other.done()) return true;
    ASSIGN_OR_RETURN(const Values got, other.Finish());
    EXPECT_EQ(got, want_inner) << "in the pauses";
    RETURN_IF_ERROR(other.Start(model, inner));
    return true;
  });
  ASSERT_OK_AND_ASSIGN(const Values got, RunPass(model, outer, &pacer));
  EXPECT_EQ(got, want_outer) << "with pauses";
}

}  // namespace

void ExpectStreamingKeepsTheBits(DeviceKind kind, encoder::ModelOptions options,
                                 const std::string& model_type, const std::string& fields) {
  const TempFolder folder;
  folder.Write("config.json",
               SmallConfig(model_type, absl::StrCat(R"("num_hidden_layers": 16, "vocab_size": 9001,
                                                       "architectures": ["AForCausalLM"],)",
                                                    fields)));
  options.random_weights = true;
  ASSERT_OK_AND_ASSIGN(const auto roomy, kernels::OpenDevice({.kind = kind}));
  ASSERT_OK_AND_ASSIGN(const auto resident, encoder::Model::Load(*roomy, folder.path(), options));
  const int64_t weights = resident->info().weight_bytes.resident;
  ASSERT_EQ(resident->info().weight_bytes.streamed, 0);
  ASSERT_OK_AND_ASSIGN(const auto tight,
                       kernels::OpenDevice({.kind = kind, .memory_budget = weights - 1}));
  ASSERT_OK_AND_ASSIGN(const auto model, encoder::Model::Load(*tight, folder.path(), options));
  const encoder::WeightBytes& bytes = model->info().weight_bytes;
  EXPECT_EQ(bytes.resident + bytes.streamed, weights);
  EXPECT_GT(bytes.per_pass, weights / 3);
  EXPECT_GT(bytes.per_second, 0);
  EXPECT_EQ(model->info().fingerprint, resident->info().fingerprint);
  EXPECT_EQ(model->info().fp8, resident->info().fp8);

  const std::vector<PassOptions> passes = PassesOfEachKind();
  std::vector<Values> want;
  for (const PassOptions& pass : passes) {
    ASSERT_OK_AND_ASSIGN(want.emplace_back(), RunPass(*resident, pass));
    ASSERT_OK_AND_ASSIGN(const Values got, RunPass(*model, pass));
    EXPECT_EQ(got, want.back()) << "pass " << want.size() - 1 << " alone";
  }
  ExpectTurnsGive(*model, passes, want);
  ExpectPausesGive(*model, passes[4], want[4], passes[1], want[1]);

  // A pass that is cancelled, or dropped halfway, may leave a copy on its way.
  for (const int pauses : {3, 10, 17}) {
    PausingPacer cancelling([left = pauses]() mutable { return --left > 0; });
    Running cancelled;
    ASSERT_OK(cancelled.Start(*model, passes[4], &cancelling));
    for (int layer = 0; layer < pauses; ++layer) ASSERT_OK(cancelled.Step());
    cancelled = {};
    ASSERT_OK_AND_ASSIGN(const Values got, RunPass(*model, passes[1]));
    EXPECT_EQ(got, want[1]) << "after a pass that was cancelled in pause " << pauses;
  }
}

}  // namespace ringattn::test
