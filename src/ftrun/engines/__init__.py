"""One process, DDP, FSDP2 and ZeRO-3, behind one interface."""
