// Compiled once per instruction set, with ISA_NAME and ISA_HEADER naming it.
#include "attention.h"
#include "matmul.h"
#include "recurrence.h"
#include "rows.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace infer {

extern const Isa ISA_NAME;
const Isa ISA_NAME = {
    NAME_OF(ISA_NAME),
    kLanes,
    kTileRows,
    normalise,
    fill_band,
    matmul,
    restore_block,
    shrink,
    rotate,
    scale,
    multiply_each,
    cap,
    store_key_value,
    store_latent,
    stage_query,
    attend_span,
    merge_span,
    convolve,
    convolve_silu,
    scan,
    gate,
    maximum,
    find_at_least,
    exponentiate,
};

}  // namespace infer
