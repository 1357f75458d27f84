// Sorts any number of small records in bounded memory, by merging runs in a scratch file.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <queue>
#include <type_traits>
#include <utility>
#include <vector>

#include "recovery/scratch_file.h"

namespace redfs::recovery {

// Add() all, then Sort(), then read. Nothing that was read counts unless status() is then OK.
template <typename Record>
  requires std::is_trivially_copyable_v<Record>
class SortedList {
 public:
  explicit SortedList(size_t run_records = 8 * kMiB / sizeof(Record)) : run_records_(run_records) {}

  void Add(const Record& record) {
    unsorted_.push_back(record);
    if (unsorted_.size() == run_records_) EndRun();
  }

  absl::Status Sort() {
    EndRun();
    unsorted_.shrink_to_fit();
    for (uint64_t run = run_records_; run < size(); run *= ScratchFile::kReaders) {
      ScratchFile merged;
      for (uint64_t first = 0; first < size(); first += run * ScratchFile::kReaders) {
        Merge(first, std::min(size(), first + run * ScratchFile::kReaders), run, merged);
      }
      RETURN_IF_ERROR(status());
      file_ = std::move(merged);
    }
    return status();
  }

  uint64_t size() const { return file_.size() / sizeof(Record); }
  const absl::Status& status() const { return file_.status(); }

  Record operator[](uint64_t index) {
    Record record;
    file_.Read(index * sizeof record, {reinterpret_cast<char*>(&record), sizeof record});
    return record;
  }

  // The index of the first record that is not below `wanted`.
  uint64_t LowerBound(const Record& wanted) {
    uint64_t low = 0;
    for (uint64_t high = size(); low < high;) {
      const uint64_t middle = low + (high - low) / 2;
      if ((*this)[middle] < wanted) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

 private:
  static void Append(ScratchFile& file, const Record& record) {
    file.Append({reinterpret_cast<const char*>(&record), sizeof record});
  }

  void EndRun() {
    std::sort(unsorted_.begin(), unsorted_.end());
    for (const Record& record : unsorted_) Append(file_, record);
    unsorted_.clear();
  }

  // Merges the runs of `run` records each that make up [first, end).
  void Merge(uint64_t first, uint64_t end, uint64_t run, ScratchFile& merged) {
    using Head = std::pair<Record, uint64_t>;
    std::priority_queue<Head, std::vector<Head>, std::greater<>> heads;
    for (uint64_t index = first; index < end; index += run) heads.emplace((*this)[index], index);
    while (!heads.empty()) {
      Append(merged, heads.top().first);
      const uint64_t next = heads.top().second + 1;
      heads.pop();
      if (next < end && next % run != 0) heads.emplace((*this)[next], next);
    }
  }

  const size_t run_records_;
  std::vector<Record> unsorted_;
  ScratchFile file_;
};

}  // namespace redfs::recovery
