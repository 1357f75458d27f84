#include "usrbio/ring_reader.h"

#include <array>
#include <random>

#include "tests/support/support.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace redfs::usrbio {
namespace {

constexpr uint32_t kEntries = 4;

struct TestRing {
  void Submit(uint64_t user_data) { layout.submission(header.submitted++).user_data = user_data; }

  alignas(RingHeader) std::array<char, RingLayout::BytesFor(kEntries)> memory{};
  RingLayout layout{memory.data(), kEntries};
  RingHeader& header = layout.header();
  RingReader reader{layout};
};

TEST_CASE_METHOD(TestRing, "submissions come out once and in order, lap after lap") {
  for (uint64_t first = 0; first < 10 * kEntries; first += kEntries) {
    for (uint64_t i = 0; i < kEntries; ++i) Submit(first + i);
    for (uint64_t i = 0; i < kEntries; ++i) CHECK(reader.Take().value().user_data == first + i);
    CHECK_FALSE(reader.Take());
  }
  CHECK_FALSE(reader.broken());
}

TEST_CASE_METHOD(TestRing, "an impossible count breaks the ring for good, and wakes its job") {
  header.submitted = GENERATE(kEntries + 1, 1U << 31, ~0U);
  CHECK_FALSE(reader.Take());
  header.submitted = 1;
  CHECK_FALSE(reader.Take());
  header.wake_at = header.job_asleep = 1;
  CHECK(reader.Publish().futex);
  CHECK(header.broken != 0);
}

TEST_CASE_METHOD(TestRing, "a sleeping job is woken once, when it has as many as it asked for") {
  header.wake_at = 2;
  header.job_asleep = 1;
  for (const bool wakes : {false, true, false}) {
    reader.Complete(0, 0);
    CHECK(reader.Publish().futex == wakes);
  }
  CHECK(header.completed == 3);
}

TEST_CASE_METHOD(TestRing, "the daemon does not fall asleep on a submission") {
  CHECK(reader.FallAsleep());
  Submit(1);
  Submit(2);
  CHECK_FALSE(reader.FallAsleep());
  reader.Take();
  CHECK_FALSE(reader.FallAsleep());
  reader.Take();
  CHECK(reader.FallAsleep());
}

TEST_CASE("the fuzz target survives random programs") {
  std::mt19937 random(1);
  for (uint64_t seed = 0; seed < 5000; ++seed) {
    const std::string program = testing::RandomBytes(random() % 600, seed);
    REQUIRE(LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(program.data()),
                                   program.size()) == 0);
  }
}

}  // namespace
}  // namespace redfs::usrbio
