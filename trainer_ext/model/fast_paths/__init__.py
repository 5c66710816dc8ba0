"""Work that a step leaves out or fuses, on any layout: padding, masks, full logits and casts."""
