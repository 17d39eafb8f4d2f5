"""Rules over Relax calls: between TVM's operators and exact ones, and the guards for NaN."""
