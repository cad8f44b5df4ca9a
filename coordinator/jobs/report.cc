#include "coordinator/jobs/report.h"

#include <algorithm>
#include <set>
#include <string>

#include "coordinator/requests/encode_request.h"
#include "daemon/wire.h"
#include "kernels/capabilities.h"
#include "ringattn/plan/context_plan.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/workspace.h"

namespace ringattn::coordinator {
namespace {

void ReportStrategy(Strategy asked, const internal::Mesh& mesh, v1::Report& report) {
  const Strategy shape = mesh.strategy();
  report.set_strategy(std::string(Name(asked == Strategy::kAuto ? shape : asked)));
  report.add_mesh(mesh.head_groups);
  report.add_mesh(mesh.ring_size);
  if (asked != Strategy::kAuto && asked != shape && mesh.ranks() > 1) {
    report.add_notes(absl::StrCat("strategy: these ranks and heads leave the ", report.strategy(),
                                  " mesh one dimension, as in ", std::string(Name(shape))));
  }
}

// Ranks on different GPUs may run different kernels. The last in the order of dispatch counts.
void ReportKernel(KernelKind asked, std::span<const internal::Computed> computed,
                  v1::Report& report) {
  const auto name = [](KernelKind kernel) { return std::string(Name(kernel)); };
  std::set<KernelKind> ran;
  KernelKind last = KernelKind::kAuto;
  for (const internal::Computed& rank : computed) {
    last = kernels::LaterKernel(last, *ran.insert(daemon::FromProto(rank.kernel())).first);
  }
  report.set_kernel(name(last));
  for (const KernelKind kernel : ran) {
    if (kernel != last) report.add_notes("kernel: some ranks ran " + name(kernel));
  }
  if (asked != KernelKind::kAuto && asked != last) {
    report.add_notes(absl::StrCat("kernel: ", name(asked),
                                  " does not take this job on this device, so ", name(last),
                                  " ran"));
  }
}

// A model that cannot multiply in FP8 as it was asked to says so in each report.
void ReportWeights(const v1::Model& model, v1::Report& report) {
  report.set_weights(model.weights());
  for (const std::string& warning : model.warnings()) {
    if (warning.starts_with("quantize: ")) report.add_notes(warning);
  }
}

// The strategy and the precision are those of the prefix's own pass, whenever that ran.
void ReportPrefix(const Job& job, const Placement& placement, v1::Report& report) {
  const Followers& inputs = *job.followers;
  report.set_prefix(inputs.found ? "found" : "computed");
  const auto spec = LayerSpec(job.model->layer_kinds(0), inputs.lengths);
  report.set_exchanged_bytes(
      (inputs.found ? 0 : report.exchanged_bytes()) +
      (spec.ok() ? internal::ContextExchangedBytes(*spec, placement.ranks) : 0));
  if (placement.precision.spec()->sage) {
    report.add_notes("sage: the prefix runs in 8 bits, and the attention of its inputs is exact");
  }
}

}  // namespace

v1::Report ReportOf(const Job& job, const Reservation& reservation,
                    std::span<const internal::Computed> computed) {
  const Placement& placement = *reservation.placement;
  v1::Report report;
  report.set_cp_size(placement.ranks);
  ReportStrategy(daemon::FromProto(job.execution.strategy()), placement.layout.mesh, report);
  report.set_transport(reservation.epoch->transport);
  ReportKernel(daemon::FromProto(job.execution.kernel()), computed, report);
  placement.precision.Report(report);
  if (job.spec.kept_blocks()) report.set_density(job.spec.kept_blocks()->density());
  if (job.model != nullptr) ReportWeights(job.model->description(), report);
  report.mutable_ranks()->Add(reservation.ranks.begin(), reservation.ranks.end());
  if (job.has_context()) {
    report.set_strategy("resident");
    report.set_exchanged_bytes(internal::ContextExchangedBytes(job.spec, placement.ranks));
  } else {
    report.set_exchanged_bytes(
        internal::ExchangedBytes(placement.precision.spec(), placement.layout));
  }
  if (job.followers) ReportPrefix(job, placement, report);
  if (std::ranges::any_of(computed, &internal::Computed::not_finite)) {
    report.add_notes(
        "warning: the result holds NaN or infinity. Such a value in K or V also spoils nearby rows "
        "that the mask hides it from, so the first bad row may lie before the bad input");
  }
  return report;
}

v1::Report MergeReports(std::span<const v1::Report> reports) {
  v1::Report merged = *std::ranges::max_element(reports, {}, &v1::Report::cp_size);
  if (reports.size() == 1) return merged;
  std::set<int> ranks;
  std::set<std::string> notes;
  v1::Timings sum;
  for (const v1::Report& report : reports) {
    ranks.insert(report.ranks().begin(), report.ranks().end());
    notes.insert(report.notes().begin(), report.notes().end());
    if (report.cp_size() != merged.cp_size())
      notes.insert("cp_size: some batches used fewer ranks");
    if (report.precision() != merged.precision()) {  // The ranks changed between them.
      merged.set_precision("sage");
      notes.insert("precision: some batches were exact");
    }
    if (report.prefix() == "computed") merged.set_prefix(report.prefix());
    sum.set_queue_ms(sum.queue_ms() + report.timings().queue_ms());
    sum.set_upload_ms(sum.upload_ms() + report.timings().upload_ms());
    sum.set_compute_ms(sum.compute_ms() + report.timings().compute_ms());
    sum.set_download_ms(sum.download_ms() + report.timings().download_ms());
  }
  merged.mutable_ranks()->Assign(ranks.begin(), ranks.end());
  merged.mutable_notes()->Assign(notes.begin(), notes.end());
  *merged.mutable_timings() = sum;
  return merged;
}

}  // namespace ringattn::coordinator
