"""Block drafters in their published layouts: DFlash, DSpark, and DSpark in DeepSeek's form."""
