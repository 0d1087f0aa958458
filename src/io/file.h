// Files by offset, so that threads can share them. Every failure names the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace mxfour::io {

using Path = std::filesystem::path;

class InputFile {
 public:
  /// Refuses a Git LFS pointer, and anything but a regular file.
  explicit InputFile(Path path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  void read(int64_t offset, int64_t bytes, void* to) const;
  [[nodiscard]] std::string read(int64_t offset, int64_t bytes) const;

  [[nodiscard]] const std::string& name() const { return path_.native(); }
  [[nodiscard]] int64_t size() const { return size_; }

 private:
  Path path_;
  int descriptor_;
  int64_t size_ = 0;
};

/// Has no name until commit(), so whatever was at the path stays whole until then. Where the file
/// system cannot do that, it has a hidden name, which only a kill leaves behind.
class OutputFile {
 public:
  /// It is made in `workplace`, on the same file system: its own folder need not exist yet.
  OutputFile(Path path, const Path& workplace);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  /// Sets the size. What is never written reads as zero.
  void resize(int64_t bytes) const;

  /// Also starts the bytes on their way to the disk.
  void write(int64_t offset, int64_t bytes, const void* from) const;

  /// Waits for the disk. Nothing that follows can run out of space for the data.
  void flush() const;

  /// A file that it replaces passes on its mode.
  void commit();

 private:
  Path path_;
  Path hidden_;
  int descriptor_;
  bool is_named_ = false;
};

/// Waits for any other process that holds one on this folder.
class FolderLock {
 public:
  explicit FolderLock(const Path& folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  int descriptor_;
};

Path folder_of(const Path& file);

}  // namespace mxfour::io
