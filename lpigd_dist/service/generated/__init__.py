"""Written by protos/generate. Do not edit."""
