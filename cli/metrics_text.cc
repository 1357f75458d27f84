#include "cli/metrics_text.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>
#include <unistd.h>

#include <cmath>
#include <ctime>
#include <fstream>

#include "base/metrics.h"

namespace redfs {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;

class Families {
 public:
  ClientMetric& Add(const std::string& name, MetricType type) {
    prometheus::MetricFamily& family = by_name_[name];
    family.name = name;
    family.type = type;
    return family.metric.emplace_back();
  }

  void AddGauge(const Checkup::Sample& sample) {
    ClientMetric& metric = Add("redfs_" + sample.name, MetricType::Gauge);
    metric.gauge.value = sample.value;
    for (const auto& [name, value] : sample.labels) metric.label.push_back({name, value});
  }

  void AddHistogram(const std::string& name, const Histogram::Values& values) {
    ClientMetric::Histogram& histogram = Add("redfs_" + name, MetricType::Histogram).histogram;
    histogram.sample_sum = static_cast<double>(values.total_nanoseconds) / 1e9;
    for (size_t bucket = 0; bucket < Histogram::kBuckets; ++bucket) {
      histogram.sample_count += values.counts[bucket];
      const bool last = bucket + 1 == Histogram::kBuckets;
      const double limit = last ? INFINITY : static_cast<double>(uint64_t{1} << bucket) / 1e6;
      histogram.bucket.push_back({histogram.sample_count, limit});
    }
  }

  std::string Serialize() const {
    std::vector<prometheus::MetricFamily> families;
    families.reserve(by_name_.size());
    for (const auto& [name, family] : by_name_) families.push_back(family);
    return prometheus::TextSerializer().Serialize(families);
  }

 private:
  std::map<std::string, prometheus::MetricFamily> by_name_;
};

// One program plays every role, so a process has metrics that it never uses.
bool BelongsTo(const std::string& role, const std::string& name) {
  for (const char* prefix : {"fuse_", "usrbio_", "readahead_", "meta_client_"}) {
    if (name.starts_with(prefix)) return role == "mount";
  }
  if (name.starts_with("meta_")) return role == "meta";
  return !name.starts_with("store_") || role == "store";
}

double ResidentBytes() {
  double virtual_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> virtual_pages >> resident_pages;
  return resident_pages * getpagesize();
}

}  // namespace

std::string MetricsText(const std::string& role, const Checkup& checkup) {
  Families families;
  families.AddGauge({"info", 1, {{"role", role}, {"version", REDFS_VERSION}}});
  families.AddGauge({"healthy", checkup.health.ok() ? 1.0 : 0.0, {{"role", role}}});
  for (const Checkup::Sample& sample : checkup.samples) families.AddGauge(sample);
  for (const auto& [name, value] : Gauge::Snapshot()) {
    if (BelongsTo(role, name)) families.AddGauge({name, static_cast<double>(value)});
  }
  for (const auto& [name, value] : Counter::Snapshot()) {
    if (!BelongsTo(role, name)) continue;
    families.Add("redfs_" + name, MetricType::Counter).counter.value = static_cast<double>(value);
  }
  for (const auto& [name, values] : Histogram::Snapshot()) {
    if (BelongsTo(role, name)) families.AddHistogram(name, values);
  }
  families.Add("process_resident_memory_bytes", MetricType::Gauge).gauge.value = ResidentBytes();
  families.Add("process_cpu_seconds_total", MetricType::Counter).counter.value =
      static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
  return families.Serialize();
}

}  // namespace redfs
