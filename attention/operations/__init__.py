"""What attention computes: each operation with its plain reference, and the mask that they all take."""
