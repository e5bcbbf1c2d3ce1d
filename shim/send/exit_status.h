// A script may end its training cleanly and then fail, as with `sys.exit(main())`. Only the C
// library is told the status, when the rank has long said goodbye.
#pragma once

#include "proto/address.h"
#include "proto/records.h"

namespace gradwatch::shim {

// If the process exits with a failing status within a minute, tells the daemon that the rank
// crashed before the step `sequence`. That takes a second at most.
void ReportFailingExit(Address address, Hello hello, uint64_t sequence);

// Training has begun again, so the exit is no longer the earlier attempt's.
void ForgetExit();

}  // namespace gradwatch::shim
