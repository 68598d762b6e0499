#include "dropout.h"

#include "team.h"

namespace fastdims {
namespace {

// Each bit of the input flips about half of the output's. The constants are those of MurmurHash3's finalizer.
FASTDIMS_INLINE Bits scramble(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6b;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35;
  return bits ^ (bits >> 16);
}

void drop(const Dropout job, Slice part) {
  const std::uint32_t least_kept = job.probability * 0x1p32, low_seed = job.seed, high_seed = job.seed >> 32;
  const Vector scale = splat(1 / (1 - job.probability));
  Bits first_indices;
  for (int lane = 0; lane < kLanes; ++lane) first_indices[lane] = part.begin + lane;
  for_each_vector(part.size(), [&](auto lanes) {
    const Bits draws = scramble(scramble(first_indices + std::uint32_t(lanes.offset) + low_seed) ^ high_seed);
    lanes.store(job.out + part.begin,
                lanes.load(job.x + part.begin) * (draws >= least_kept ? scale : Vector{}));
  });
}

}  // namespace

void dropout(const Dropout& job, int threads) {
  Team::gather(threads, 32.0 * job.size, [&](Team& team) {
    team.run(team.shares(), [&](Index share) { drop(job, Slice(job.size, team.shares(), share, kLanes)); });
  });
}

}  // namespace fastdims
