"""Small generated tasks, which tell designs apart where the loss on text cannot."""
