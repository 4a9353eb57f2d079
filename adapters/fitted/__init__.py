"""One method, fitted: saved to a file, used on new images, or wrapped for scikit-learn."""
