"""Handles rows and what they hold: chats, images, targets, box formats, phrasings, splits and augmentation."""
