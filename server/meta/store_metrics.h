// What both back ends count.
#pragma once

#include "base/metrics.h"

namespace redfs::meta {

inline Counter store_syncs("meta_syncs_total");
inline Counter store_writes("meta_write_transactions_total");

}  // namespace redfs::meta
