// Compiled once per instruction set, with ISA_NAME and ISA_HEADER naming it.
#include "attention.h"
#include "product.h"
#include "rows.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace infer {

extern const Isa ISA_NAME;
const Isa ISA_NAME = {
    NAME_OF(ISA_NAME), kLanes,     kTileRows, normalise,     fill_band,    product,
    restore_block,     reduce,     rotate,    scale,         cap,          store_key_value,
    attend_span,       merge_span, maximum,   find_at_least, exponentiate,
};

}  // namespace infer
