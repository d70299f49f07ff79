"""Negative selection: detector spheres that cover the non-self region of a bounding box.

The VorNSA paper calls spheres inside the cube type I, and those on its boundary type II. Its
definition omits the corners of the cube, but its detection rate requires them. The paper does not
specify the following, so they are choices of this implementation:

- The bounding box is the training range, extended by the self radius on each side. Without
  `bounds`, constant columns are excluded from the diagram and get the Gaussian's tolerance.
- The score of a row outside the box is the margin at the nearest point of the box, if positive,
  plus the scaled L1 distance to that point.
- A large training set is downsampled on a voxel grid and sorted in farthest-first order. The sites
  are a prefix of that order.

The baselines stop after at most `max_candidates` candidates. `RNSA` keeps a candidate whose
distance to every site exceeds its radius plus the self radius. `VDetector` stops after
1 / (1 - coverage) consecutive covered candidates.
"""
