package dev.shoal;

/** A reduction operator. Integers wrap, and 16-bit floats accumulate in float32. */
public enum Op {
  // In the order of shoal_op.
  SUM,
  /** Divides by the number of contributors. Integers are rounded toward zero. */
  AVG,
  PRODUCT,
  MIN,
  MAX,
  AND,
  OR,
  XOR
}
