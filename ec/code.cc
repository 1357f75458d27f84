#include "ec/code.h"

#include <isa-l/erasure_code.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <string>

#include "absl/container/flat_hash_map.h"

namespace redfs {
namespace {

constexpr size_t kTableBytesPerCoefficient = 32;
constexpr size_t kMaxCachedCoders = 1024;  // Of at most 10 KiB each.

unsigned char** AsIsal(std::span<char* const> pointers) {
  return reinterpret_cast<unsigned char**>(const_cast<char**>(pointers.data()));
}

}  // namespace

ColumnCoder ColumnCoder::Encoder(const Geometry& geometry) {
  std::vector<uint32_t> columns(geometry.width());
  std::iota(columns.begin(), columns.end(), 0);
  return {geometry, std::span(columns).first(geometry.k), std::span(columns).last(geometry.m)};
}

const ColumnCoder& ColumnCoder::For(const Geometry& geometry, std::span<const uint32_t> sources,
                                    std::span<const uint32_t> targets) {
  thread_local absl::flat_hash_map<std::string, ColumnCoder> cache;
  // A row of the matrix depends on k and on its column, but not on m.
  std::string key(1, static_cast<char>(geometry.k));
  key.append(sources.begin(), sources.end()).append(targets.begin(), targets.end());
  if (cache.size() >= kMaxCachedCoders) cache.clear();
  return cache.try_emplace(std::move(key), geometry, sources, targets).first->second;
}

ColumnCoder::ColumnCoder(const Geometry& geometry, std::span<const uint32_t> sources,
                         std::span<const uint32_t> targets)
    : tables_(kTableBytesPerCoefficient * geometry.k * targets.size()) {
  const size_t k = geometry.k;
  REDFS_CHECK(sources.size() == k);
  // Row c of `code` gives column c from the data; `inverse` gives the data from the sources.
  std::vector<unsigned char> code(geometry.width() * k);
  gf_gen_cauchy1_matrix(code.data(), static_cast<int>(geometry.width()), static_cast<int>(k));
  std::vector<unsigned char> source_rows(k * k);
  for (size_t i = 0; i < k; ++i) std::copy_n(&code[sources[i] * k], k, &source_rows[i * k]);
  std::vector<unsigned char> inverse(k * k);
  REDFS_CHECK(gf_invert_matrix(source_rows.data(), inverse.data(), static_cast<int>(k)) == 0);

  std::vector<unsigned char> rows(targets.size() * k);
  for (size_t row = 0; row < targets.size(); ++row) {
    for (size_t source = 0; source < k; ++source) {
      for (size_t data = 0; data < k; ++data) {
        rows[(row * k) + source] ^=
            gf_mul(code[(targets[row] * k) + data], inverse[(data * k) + source]);
      }
    }
  }
  ec_init_tables(static_cast<int>(k), static_cast<int>(targets.size()), rows.data(),
                 tables_.data());
}

void ColumnCoder::Apply(size_t size, std::span<char* const> sources,
                        std::span<char* const> targets) const {
  REDFS_CHECK(tables_.size() == kTableBytesPerCoefficient * sources.size() * targets.size());
  if (targets.empty()) return;
  ec_encode_data(static_cast<int>(size), static_cast<int>(sources.size()),
                 static_cast<int>(targets.size()), const_cast<unsigned char*>(tables_.data()),
                 AsIsal(sources), AsIsal(targets));
}

void ColumnCoder::Apply(size_t size, std::span<const BufferList> sources,
                        std::span<char* const> targets) const {
  static std::array<char, kMaxUnitBytes> zeros{};
  REDFS_CHECK(size <= zeros.size());
  std::array<std::span<char>, kMaxDataShards> pieces{};
  std::array<size_t, kMaxDataShards> next_piece{};
  std::array<char*, kMaxDataShards> from{};
  std::array<char*, kMaxParityShards> to{};
  // Each run ends where the next piece of any source does.
  for (size_t done = 0; done < size;) {
    size_t run = size - done;
    for (size_t i = 0; i < sources.size(); ++i) {
      while (pieces[i].empty()) {
        pieces[i] = next_piece[i] < sources[i].size() ? sources[i][next_piece[i]++].span() : zeros;
      }
      from[i] = pieces[i].data();
      run = std::min(run, pieces[i].size());
    }
    for (size_t i = 0; i < targets.size(); ++i) to[i] = targets[i] + done;
    Apply(run, std::span(from).first(sources.size()), std::span(to).first(targets.size()));
    for (size_t i = 0; i < sources.size(); ++i) pieces[i] = pieces[i].subspan(run);
    done += run;
  }
}

}  // namespace redfs
