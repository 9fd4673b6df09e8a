"""The torch.compile backend behind `js.compile`."""
